/* A batch of outputs in vLLM's API server. The twins are in engines/vllm/serving/per_batch.py and
   capture/server/hand_on.py. */
#include "speedups.h"

#define OWNERS(X) X(streams)
#define SLOTS(X) \
    X(streams, engine, NULL) X(streams, last, &PyDict_Type) X(streams, began, &PyLong_Type) X(streams, worked, NULL)
#define NAMES(X) X(request_id)
#include "bound.h"

static PyObject *by_processor, *tag, *twin, *record_in_python;

static int add_gap(PyObject *gaps, long long nanoseconds, Py_ssize_t requests) {
    if (requests == 0) return 0;
    OWNED gap = Py_BuildValue("(Ln)", nanoseconds, requests);
    return gap == NULL ? -1 : PyList_Append(gaps, gap);
}

static PyObject *take_up(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    OWNED streams = find_by_id(by_processor, args[0]);
    if (streams == NULL) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    if (!PyList_Check(args[1]) || !LOAD(streams, streams)) return hand_over(twin, args, count);
    long long now = monotonic_ns(), run_since = 0;
    Py_ssize_t run = 0;  /* neighbours mostly had their last outputs together */
    OWNED stamp = PyLong_FromLongLong(now);
    OWNED firsts = PyList_New(0);
    OWNED gaps = PyList_New(0);
    OWNED example = Py_NewRef(Py_None);
    for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyList_GET_SIZE(args[1]); at++) {
        OWNED output = Py_NewRef(PyList_GET_ITEM(args[1], at));
        OWNED id = ATTRIBUTE(output, request_id);
        PyObject *last = id == NULL ? NULL : PyDict_GetItemWithError(GET(streams, last), id);
        if (last == NULL) continue;
        if (!has_type(last, &PyLong_Type)) return NULL;
        long long since = PyLong_AsLongLong(last);
        if (PyDict_SetItem(GET(streams, last), id, stamp) < 0 || (since < 0 && PyList_Append(firsts, id) < 0)) return NULL;
        if (example == Py_None) Py_SETREF(example, Py_NewRef(id));
        if (since > 0 && since != run_since) {
            if (add_gap(gaps, now - run_since, run) < 0) return NULL;
            run_since = since, run = 0;
        }
        run += since > 0;
    }
    if (PyErr_Occurred() || add_gap(gaps, now - run_since, run) < 0) return NULL;
    OWNED event = TUPLE(tag, GET(streams, engine), GET(streams, worked), example, firsts, gaps);
    OWNED events = TUPLE(event);
    OWNED recorded = events == NULL ? NULL : append_to_journal(events) ? Py_NewRef(Py_None) : CALL(record_in_python, event);
    return recorded == NULL || SET(streams, began, Py_NewRef(stamp)) < 0 ? NULL : Py_NewRef(streams);
}

static PyObject *handed_on(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    if (!LOAD(streams, args[0]) || SET(streams, worked, PyLong_FromLongLong(monotonic_ns() - NUMBER(streams, began))) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *bind_server(PyObject *module, PyObject *args) {
    PyObject *kind;
    if (!begin_binding(&bound, args)
        || !PyArg_ParseTuple(args, "OO!OOO", &kind, &PyDict_Type, &by_processor, &tag, &twin, &record_in_python))
        return NULL;
    return finish_binding(args, &kind);
}

PyMethodDef server_functions[] = {READER(take_up), READER(handed_on), {"bind_server", bind_server, METH_VARARGS}, {NULL}};
