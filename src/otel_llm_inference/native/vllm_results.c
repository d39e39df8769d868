/* What a vLLM worker's result says besides its tokens. These are the twins of engines/vllm/core/results.py. */
#include "speedups.h"

#define OWNERS(X) X(watch)
#define SLOTS(X) X(watch, engine, NULL) X(watch, unwritten, &PyList_Type) X(watch, draft_counts, &PyDict_Type)
#define NAMES(X) \
    X(scheduled_spec_decode_tokens) X(req_ids) X(sampled_token_ids) X(num_drafted_tokens_per_req) X(requests) X(status) \
    X(is_finished) X(num_stale_output_tokens) X(drop_stale_output) X(num_nans_in_logits)
#include "bound.h"

static struct { PyObject *count_drafts, *find_nans; } twins;
static PyObject *watches, *verified_tag;

static int is_pair(PyObject *value) { return PyTuple_Check(value) && PyTuple_GET_SIZE(value) == 2; }

/* An attribute that only some releases have. */
static PyObject *optional(PyObject *object, PyObject *name) {
    if (object == NULL || PyErr_Occurred()) return NULL;
    PyObject *value = PyObject_GetAttr(object, name);
    if (value != NULL || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static int is_true(PyObject *made) {
    OWNED value = made;
    return value == NULL ? -1 : PyObject_IsTrue(value);
}

/* `results._is_taken`. `live` keeps the last status that was not a finished one, since to ask runs Python. */
static int is_taken(PyObject *request, PyObject **live) {
    OWNED status = ATTRIBUTE(request, status);
    if (status == NULL) return -1;
    if (status != *live) {
        int is_finished = is_true(CALL_METHOD(names.is_finished, request));
        if (is_finished) return is_finished < 0 ? -1 : 0;
        Py_XSETREF(*live, Py_NewRef(status));
    }
    int is_dropped = is_true(optional(request, names.drop_stale_output));
    if (is_dropped > 0) is_dropped = is_true(ATTRIBUTE(request, num_stale_output_tokens));
    return is_dropped < 0 ? -1 : !is_dropped;
}

static int add_to_request(View *view, PyObject *id, long long drafted, long long accepted) {
    OWNED before = Py_XNewRef(PyDict_GetItemWithError(GET(watch, draft_counts), id));
    if (before != NULL) {
        if (!is_pair(before)) return unexpected(before);
        drafted += PyLong_AsLongLong(PyTuple_GET_ITEM(before, 0));
        if (!PyErr_Occurred()) accepted += PyLong_AsLongLong(PyTuple_GET_ITEM(before, 1));
    }
    OWNED all_drafted = PyLong_FromLongLong(drafted);
    OWNED all_accepted = PyLong_FromLongLong(accepted);
    OWNED counts = TUPLE(all_drafted, all_accepted);
    return counts == NULL ? -1 : PyDict_SetItem(GET(watch, draft_counts), id, counts);
}

static PyObject *count_drafts(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    if (!is_pair(args[1])) return hand_over(twins.count_drafts, args, count);
    VIEW;
    PyObject *result = PyTuple_GET_ITEM(args[1], 1);
    OWNED drafts = ATTRIBUTE(PyTuple_GET_ITEM(args[1], 0), scheduled_spec_decode_tokens);
    if (drafts != NULL && PyDict_Check(drafts) && !PyDict_GET_SIZE(drafts)) Py_RETURN_NONE;
    OWNED watch = find_by_id(watches, args[0]);
    OWNED requests = ATTRIBUTE(args[0], requests);
    OWNED ids = ATTRIBUTE(result, req_ids);
    OWNED sampled = ATTRIBUTE(result, sampled_token_ids);
    OWNED reported = optional(result, names.num_drafted_tokens_per_req);
    if (PyErr_Occurred() || !LOAD(watch, watch) || !PyDict_Check(drafts) || !PyDict_Check(requests) || !PyList_Check(ids)
        || !PyList_Check(sampled))
        return hand_over(twins.count_drafts, args, count);
    OWNED live = NULL;
    long long all_drafted = 0, all_accepted = 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(ids) && at < PyList_GET_SIZE(sampled); at++) {
        OWNED id = Py_NewRef(PyList_GET_ITEM(ids, at));
        long long accepted = length(Py_NewRef(PyList_GET_ITEM(sampled, at))) - 1;
        OWNED own = accepted < 0 ? NULL : Py_XNewRef(PyDict_GetItemWithError(drafts, id));
        long long drafted = length(Py_XNewRef(own));
        OWNED request = drafted <= 0 ? NULL : Py_XNewRef(PyDict_GetItemWithError(requests, id));
        if (request != NULL && is_taken(request, &live) > 0) {
            if (reported != Py_None) drafted = integer(PySequence_GetItem(reported, at));
            if (PyErr_Occurred() || add_to_request(view, id, drafted, accepted) < 0) return NULL;
            all_drafted += drafted, all_accepted += accepted;
        }
        if (PyErr_Occurred()) return NULL;
    }
    if (!all_drafted) Py_RETURN_NONE;
    OWNED event = Py_BuildValue("OOLL", verified_tag, GET(watch, engine), all_drafted, all_accepted);
    return event == NULL || PyList_Append(GET(watch, unwritten), event) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The twin is given any step that has a NaN. */
static PyObject *find_nans(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    OWNED nans = is_pair(args[1]) ? ATTRIBUTE(PyTuple_GET_ITEM(args[1], 1), num_nans_in_logits) : NULL;
    if (nans == Py_None) Py_RETURN_NONE;
    if (nans == NULL || !PyDict_Check(nans)) return hand_over(twins.find_nans, args, count);
    PyObject *found;
    for (Py_ssize_t position = 0; PyDict_Next(nans, &position, NULL, &found);)
        if (!PyLong_CheckExact(found) || PyObject_IsTrue(found)) return hand_over(twins.find_nans, args, count);
    Py_RETURN_NONE;
}

static PyObject *bind_results(PyObject *module, PyObject *args) {
    PyObject *given[OWNER_COUNT];
    if (!begin_binding(&bound, args)
        || !PyArg_ParseTuple(args, "OO!O(OO)", &given[0], &PyDict_Type, &watches, &verified_tag, &twins.count_drafts, &twins.find_nans))
        return NULL;
    return finish_binding(args, given);
}

PyMethodDef result_functions[] = {
    READER(count_drafts), READER(find_nans),
    {"bind_results", bind_results, METH_VARARGS},
    {NULL},
};
