/* The twins of the functions in capture/scheduler/paging.py, which run in every step. They work on the same recorder,
   and hand over whatever is out of the ordinary before they have changed it. An event is a tuple of its tag and its
   fields. */
#include "speedups.h"

#define OWNERS(X) X(recorder)
#define SLOTS(X) \
    X(recorder, engine, NULL) X(recorder, unwritten, &PyList_Type) X(recorder, batch, &PySet_Type) \
    X(recorder, gauges, &PyDict_Type) X(recorder, live, &PyLong_Type) X(recorder, scheduled_steps, &PyLong_Type) \
    X(recorder, completed_steps, &PyLong_Type) X(recorder, epoch, &PyLong_Type) X(recorder, log, NULL) \
    X(recorder, requests, &PyDict_Type) X(recorder, running, &PySet_Type) X(recorder, members, &PySet_Type) \
    X(recorder, prefilled, &PyList_Type) X(recorder, in_flight, &PyList_Type) X(recorder, id_of, NULL) \
    X(recorder, grows_by_one, NULL)
#define NAMES(X) X(queues) X(device) X(flush)
#include "bound.h"
#define MAX_IN_FLIGHT 64

static struct { PyObject *decode, *complete, *report; } twins;
static struct { PyObject *scheduled, *completed, *pool, *queues; } tags;
static PyObject *zero;

#define EVENT(kind, ...) TUPLE(tags.kind, GET(recorder, engine), __VA_ARGS__)

/* These two take the event's reference. */
static int add_event(View *view, PyObject *made) {
    OWNED event = made;
    return event == NULL ? -1 : PyList_Append(GET(recorder, unwritten), event);
}

static int add_gauge(View *view, PyObject *subject, PyObject *made) {
    OWNED event = made;
    OWNED before = event == NULL ? NULL : Py_XNewRef(PyDict_GetItemWithError(GET(recorder, gauges), subject));
    int is_same = before != NULL && PyTuple_Check(before) ? PyObject_RichCompareBool(before, event, Py_EQ) : 0;
    if (PyErr_Occurred() || is_same) return is_same > 0 ? 0 : -1;
    return PyDict_SetItem(GET(recorder, gauges), subject, event) < 0 ? -1 : add_event(view, Py_NewRef(event));
}

static PyObject *flush(View *view) {
    PyObject *events = GET(recorder, unwritten);
    if (PyList_GET_SIZE(events) && (GET(recorder, log) != Py_None || !append_to_journal(events)))
        return PyErr_Occurred() ? NULL : CALL_METHOD(names.flush, OBJECT(recorder));
    return clear(events) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Moves each of `requests` that is not among `others` into the batch, or out of it, and lists the ids that moved. */
static int move(View *view, PyObject *requests, PyObject *others, int joins, PyObject *moved) {
    PyObject *batch = GET(recorder, batch);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(requests); at++) {
        OWNED request = Py_NewRef(PyList_GET_ITEM(requests, at));
        if (PySet_Contains(others, request)) continue;
        OWNED id = PyErr_Occurred() ? NULL : CALL(GET(recorder, id_of), request);
        if (id == NULL) return -1;
        if (PySet_Contains(batch, id) == joins) continue;
        if (!joins && PyDict_GetItemWithError(GET(recorder, requests), id) != request) continue;
        if ((joins ? PySet_Add : PySet_Discard)(batch, id) < 0 || PyList_Append(moved, id) < 0) return -1;
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *decode(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 4)) return NULL;
    VIEW;
    PyObject *requests = args[1];
    if (!LOAD(recorder, args[0]) || !PyList_Check(requests) || GET(recorder, grows_by_one) != Py_True
        || PyList_GET_SIZE(GET(recorder, in_flight)) >= MAX_IN_FLIGHT)
        return hand_over(twins.decode, args, count);
    OWNED members = PySet_New(requests);
    OWNED gone = members == NULL ? NULL : PyNumber_Subtract(GET(recorder, members), members);
    OWNED departed = gone == NULL ? NULL : PySequence_List(gone);
    OWNED joined = PyList_New(0);
    OWNED left = PyList_New(0);
    OWNED silent = PyList_New(0);
    OWNED size = PyLong_FromSsize_t(PyList_GET_SIZE(requests));
    if (PyErr_Occurred() || move(view, departed, members, 0, left) < 0
        || move(view, GET(recorder, prefilled), members, 0, left) < 0
        || move(view, requests, GET(recorder, members), 1, joined) < 0 || clear(GET(recorder, prefilled)) < 0)
        return NULL;
    OWNED flying = TUPLE(members, silent);
    if (SET(recorder, members, Py_NewRef(members)) < 0 || ADD(recorder, scheduled_steps, 1) < 0
        || PyList_Append(GET(recorder, in_flight), flying) < 0)
        return NULL;
    PyObject *number = GET(recorder, scheduled_steps);
    if (add_event(view, EVENT(scheduled, number, size, joined, left, zero, args[2], args[3])) < 0) return NULL;
    Py_RETURN_NONE;
}

/* A step in flight is its batch, and a list of those that get no token. */
static int is_step(PyObject *step) {
    return PyTuple_Check(step) && PyTuple_GET_SIZE(step) == 2 && PySet_Check(PyTuple_GET_ITEM(step, 0))
        && PyList_Check(PyTuple_GET_ITEM(step, 1));
}

static PyObject *complete(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 4)) return NULL;
    VIEW;
    PyObject *in_flight = LOAD(recorder, args[0]) ? GET(recorder, in_flight) : NULL;
    if (in_flight == NULL || !PyList_GET_SIZE(in_flight) || !is_step(PyList_GET_ITEM(in_flight, 0)) || args[2] != Py_None)
        return hand_over(twins.complete, args, count);
    OWNED step = Py_NewRef(PyList_GET_ITEM(in_flight, 0));
    PyObject *silent = PyTuple_GET_ITEM(step, 1);
    OWNED tokens = PyLong_FromSsize_t(PySet_GET_SIZE(PyTuple_GET_ITEM(step, 0)) - PyList_GET_SIZE(silent));
    if (ADD(recorder, completed_steps, 1) < 0 || PyList_SetSlice(in_flight, 0, 1, NULL) < 0
        || add_event(view, EVENT(completed, GET(recorder, completed_steps), tokens, silent, args[1])) < 0)
        return NULL;
    return args[3] == Py_True ? flush(view) : Py_NewRef(Py_None);
}

static PyObject *report(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 4)) return NULL;
    VIEW;
    PyObject *pool = args[3];
    if (!LOAD(recorder, args[0])) return hand_over(twins.report, args, count);
    Py_ssize_t live = PyDict_GET_SIZE(GET(recorder, requests)), at_work = PySet_GET_SIZE(GET(recorder, running));
    if (!at_work || live != NUMBER(recorder, live) || (long long)journal_epoch() != NUMBER(recorder, epoch)
        || GET(recorder, log) != Py_None || !PyTuple_Check(pool) || PyTuple_GET_SIZE(pool) != 3)
        return hand_over(twins.report, args, count);
    OWNED running = PyLong_FromSsize_t(at_work);
    OWNED waiting = PyLong_FromSsize_t(live - at_work);
    PyObject **pages = &PyTuple_GET_ITEM(pool, 0);
    if (add_gauge(view, names.queues, EVENT(queues, running, waiting, Py_None, args[1], args[2])) < 0
        || add_gauge(view, names.device, EVENT(pool, names.device, pages[0], pages[1], pages[2], zero)) < 0)
        return NULL;
    return flush(view);
}

static PyObject *bind_paging(PyObject *module, PyObject *args) {
    PyObject *kind;
    if (!begin_binding(&bound, args)
        || !PyArg_ParseTuple(args, "O(OOOO)(OOO)", &kind, &tags.scheduled, &tags.completed, &tags.pool, &tags.queues,
                             &twins.decode, &twins.complete, &twins.report)
        || (zero = PyLong_FromLong(0)) == NULL)
        return NULL;
    return finish_binding(args, &kind);
}

PyMethodDef paging_functions[] = {
    READER(decode), READER(complete), READER(report), {"bind_paging", bind_paging, METH_VARARGS}, {NULL},
};
