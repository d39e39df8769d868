/* The twins of the functions in capture/paging.py, which run in every step. They work on the same recorder, and hand
   over whatever is out of the ordinary before they have changed it. An event is a tuple of its tag and its fields. */
#include "speedups.h"

#define SLOTS(X) \
    X(0, recorder, engine) X(0, recorder, unwritten) X(0, recorder, batch) X(0, recorder, gauges) X(0, recorder, live) \
    X(0, recorder, scheduled_steps) X(0, recorder, completed_steps) X(0, recorder, epoch) X(0, recorder, log) \
    X(0, recorder, requests) X(0, recorder, running) X(0, recorder, members) X(0, recorder, prefilled) \
    X(0, recorder, in_flight) X(0, recorder, id_of) X(0, recorder, grows_by_one)
#define NAMES(X) X(queues) X(device) X(flush)
#include "bound.h"
#define MOST_IN_FLIGHT 64

static struct { PyObject *decode, *complete, *report; } twins;
static struct { PyObject *scheduled, *completed, *pool, *queues; } tags;
static PyObject *bound, *zero;

#define EVENT(kind, ...) TUPLE(tags.kind, GET(recorder, engine), __VA_ARGS__)

/* These two take the event's reference. */
static int add_event(PyObject *recorder, PyObject *made) {
    OWNED event = made;
    return event == NULL ? -1 : PyList_Append(GET(recorder, unwritten), event);
}

static int add_gauge(PyObject *recorder, PyObject *subject, PyObject *made) {
    OWNED event = made;
    PyObject *before = event == NULL ? NULL : PyDict_GetItemWithError(GET(recorder, gauges), subject);
    int is_same = before != NULL && PyTuple_Check(before) ? PyObject_RichCompareBool(before, event, Py_EQ) : 0;
    if (PyErr_Occurred() || is_same) return is_same > 0 ? 0 : -1;
    return PyDict_SetItem(GET(recorder, gauges), subject, event) < 0 ? -1 : add_event(recorder, Py_NewRef(event));
}

static PyObject *count_up(PyObject **slot) {
    PyObject *next = PyLong_FromLongLong(PyLong_AsLongLong(*slot) + 1);
    if (next != NULL) Py_SETREF(*slot, next);
    return next;
}

static PyObject *flush(PyObject *recorder) {
    PyObject *events = GET(recorder, unwritten);
    if (PyList_GET_SIZE(events) && (GET(recorder, log) != Py_None || !append_to_journal(events)))
        return PyErr_Occurred() ? NULL : CALL_METHOD(names.flush, recorder);
    return clear(events) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Moves each of `requests` that is not among `others` into the batch, or out of it, and lists the ids that moved. */
static int move(PyObject *recorder, PyObject *requests, PyObject *others, int joins, PyObject *moved) {
    PyObject *batch = GET(recorder, batch);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(requests); at++) {
        OWNED request = Py_NewRef(PyList_GET_ITEM(requests, at));
        if (PySet_Contains(others, request)) continue;
        OWNED id = CALL(GET(recorder, id_of), request);
        if (id == NULL) return -1;
        if (PySet_Contains(batch, id) == joins) continue;
        if (!joins && PyDict_GetItemWithError(GET(recorder, requests), id) != request) continue;
        if ((joins ? PySet_Add : PySet_Discard)(batch, id) < 0 || PyList_Append(moved, id) < 0) return -1;
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *decode(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    PyObject *recorder = args[0], *requests = args[1];
    if (!PyList_Check(requests) || GET(recorder, grows_by_one) != Py_True
        || PyList_GET_SIZE(GET(recorder, in_flight)) >= MOST_IN_FLIGHT)
        return hand_over(twins.decode, args, count);
    OWNED members = PySet_New(requests);
    OWNED gone = members == NULL ? NULL : PyNumber_Subtract(GET(recorder, members), members);
    OWNED departed = gone == NULL ? NULL : PySequence_List(gone);
    OWNED joined = PyList_New(0);
    OWNED left = PyList_New(0);
    OWNED silent = PyList_New(0);
    OWNED size = PyLong_FromSsize_t(PyList_GET_SIZE(requests));
    if (PyErr_Occurred() || move(recorder, departed, members, 0, left) < 0
        || move(recorder, GET(recorder, prefilled), members, 0, left) < 0
        || move(recorder, requests, GET(recorder, members), 1, joined) < 0 || clear(GET(recorder, prefilled)) < 0)
        return NULL;
    Py_SETREF(GET(recorder, members), Py_NewRef(members));
    OWNED flying = TUPLE(members, silent);
    PyObject *number = flying == NULL ? NULL : count_up(&GET(recorder, scheduled_steps));
    if (number == NULL || PyList_Append(GET(recorder, in_flight), flying) < 0) return NULL;
    if (add_event(recorder, EVENT(scheduled, number, size, joined, left, zero, args[2], args[3])) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *complete(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    PyObject *recorder = args[0], *in_flight = GET(recorder, in_flight);
    if (!PyList_GET_SIZE(in_flight) || args[2] != Py_None) return hand_over(twins.complete, args, count);
    OWNED step = Py_NewRef(PyList_GET_ITEM(in_flight, 0));
    PyObject *silent = PyTuple_GET_ITEM(step, 1);
    OWNED tokens = PyLong_FromSsize_t(PySet_GET_SIZE(PyTuple_GET_ITEM(step, 0)) - PyList_GET_SIZE(silent));
    PyObject *number = tokens == NULL ? NULL : count_up(&GET(recorder, completed_steps));
    if (number == NULL || PyList_SetSlice(in_flight, 0, 1, NULL) < 0
        || add_event(recorder, EVENT(completed, number, tokens, silent, args[1])) < 0)
        return NULL;
    return args[3] == Py_True ? flush(recorder) : Py_NewRef(Py_None);
}

static PyObject *report(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    PyObject *recorder = args[0], *pool = args[3];
    Py_ssize_t live = PyDict_GET_SIZE(GET(recorder, requests)), at_work = PySet_GET_SIZE(GET(recorder, running));
    if (!at_work || live != NUMBER(recorder, live) || (long long)journal_epoch() != NUMBER(recorder, epoch)
        || GET(recorder, log) != Py_None || !PyTuple_Check(pool) || PyTuple_GET_SIZE(pool) != 3)
        return hand_over(twins.report, args, count);
    OWNED running = PyLong_FromSsize_t(at_work);
    OWNED waiting = PyLong_FromSsize_t(live - at_work);
    PyObject **pages = &PyTuple_GET_ITEM(pool, 0);
    if (add_gauge(recorder, names.queues, EVENT(queues, running, waiting, Py_None, args[1], args[2])) < 0
        || add_gauge(recorder, names.device, EVENT(pool, names.device, pages[0], pages[1], pages[2], zero)) < 0)
        return NULL;
    return flush(recorder);
}

static PyObject *bind_paging(PyObject *module, PyObject *args) {
    PyObject *kind;
    if (!PyArg_ParseTuple(args, "O(OOOO)(OOO)", &kind, &tags.scheduled, &tags.completed, &tags.pool, &tags.queues,
                          &twins.decode, &twins.complete, &twins.report)
        || (zero = PyLong_FromLong(0)) == NULL)
        return NULL;
    Py_XSETREF(bound, Py_NewRef(args));  /* it keeps all of these alive */
    return bind_slots_and_names(&kind);
}

PyMethodDef paging_functions[] = {
    READER(decode), READER(complete), READER(report), {"bind_paging", bind_paging, METH_VARARGS}, {NULL},
};
