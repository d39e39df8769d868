/* The input dump's ordinary calls. The others are handed to the twins in engines/vllm/dump.py.

   A message is JSON, `[dump, [[kind, time, values...]...]]`, and dump/columns.py makes records of it. */
#include "speedups.h"
#include <time.h>

#define OWNERS(X) X(watch) X(dump) X(sender)
#define SLOTS(X) \
    X(watch, dump, NULL) X(watch, instance, NULL) X(watch, scheduled, &PyLong_Type) X(watch, completed, &PyLong_Type) \
    X(watch, ended, &PyList_Type) X(watch, is_updating, NULL) X(watch, has_had_sessions, NULL) X(dump, id, NULL) \
    X(dump, lost, &PyLong_Type) X(dump, sender, NULL) X(dump, to_restate, &PySet_Type) \
    X(sender, words, &PyMemoryView_Type) X(sender, ring, &PyMemoryView_Type) X(sender, is_open, NULL)
#define NAMES(X) \
    X(num_scheduled_tokens) X(total_num_scheduled_tokens) X(scheduled_new_reqs) X(scheduled_cached_reqs) \
    X(scheduled_spec_decode_tokens) X(req_ids) X(num_computed_tokens) X(new_block_ids) X(resumed_req_ids) X(outputs) \
    X(new_token_ids) X(request_id) X(requests) X(prompt_token_ids) X(sampling_params) X(arrival) X(scheduled) \
    X(sampled) X(ended) X(tolist)
#include "bound.h"

static struct { PyObject *dump_request, *restate_dump, *dump_step, *dump_output, *dump_end, *dump_failure; } twins;
static PyObject *watches, *admission, *sampling_names, *sampling_values, *extra_values;
static int64_t nanoseconds;

static void release_buffer(Py_buffer *buffer) { PyBuffer_Release(buffer); }
#define BUFFER __attribute__((cleanup(release_buffer))) Py_buffer

/* The twin of `put_message` in dump/queue.py. It is 0 if there is no room, and -1 if these are no queue. */
static int put_in_queue(PyObject *words_view, PyObject *ring_view, const char *message, uint64_t length) {
    BUFFER header = {0};
    BUFFER memory = {0};
    if (PyObject_GetBuffer(words_view, &header, PyBUF_WRITABLE) < 0 || PyObject_GetBuffer(ring_view, &memory, PyBUF_WRITABLE) < 0)
        return -1;
    if (header.len < 2 * (Py_ssize_t)sizeof(uint64_t) || (uintptr_t)header.buf % sizeof(uint64_t))
        return PyErr_SetString(PyExc_ValueError, "a queue's header is two aligned words"), -1;
    uint64_t *words = header.buf, size = memory.len, head = words[0], prefix = __builtin_bswap64(length);
    char *ring = memory.buf;
    if (head + sizeof prefix + length - __atomic_load_n(&words[1], __ATOMIC_ACQUIRE) > size || length + 8 > size) return 0;
    copy_to_ring(ring, size, head, (char *)&prefix, sizeof prefix);
    copy_to_ring(ring, size, head + sizeof prefix, message, length);
    __atomic_store_n(&words[0], head + sizeof prefix + length, __ATOMIC_RELEASE);
    return 1;
}

static PyObject *put_message(PyObject *module, PyObject *args) {
    PyObject *words, *ring;
    const char *message;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O!O!y#", &PyMemoryView_Type, &words, &PyMemoryView_Type, &ring, &message, &length))
        return NULL;
    int is_put = put_in_queue(words, ring, message, length);
    return is_put < 0 ? NULL : PyBool_FromLong(is_put);
}

/* It loads the dump and its sender. */
static int is_whole(View *view) {
    return LOAD(dump, GET(watch, dump)) && LOAD(sender, GET(dump, sender)) && !NUMBER(dump, lost)
        && !PySet_GET_SIZE(GET(dump, to_restate)) && GET(sender, is_open) == Py_True;
}

static PyObject *wall_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return PyLong_FromLongLong((int64_t)now.tv_sec * 1000000000 + now.tv_nsec);
}

/* It takes the reference of `made`, a sequence of messages. Returns 0 if nothing was sent. */
static int send_all(View *view, PyObject *made, int64_t began) {
    OWNED messages = made;
    size_t length;
    if (messages == NULL || PyErr_Occurred() || !is_whole(view) || !begin_record() || !put("[", 1)
        || !put_value(GET(dump, id), PY_SSIZE_T_MAX, 0) || !put(",", 1) || !put_value(messages, PY_SSIZE_T_MAX, 0)
        || !put("]", 1))
        return 0;
    const char *payload = record_payload(&length);
    if (put_in_queue(GET(sender, words), GET(sender, ring), payload, length) <= 0) return 0;
    nanoseconds += monotonic_ns() - began;
    return 1;
}

static int is_absent(PyObject *value) {
    return value == Py_None || value == Py_False || (PyLong_CheckExact(value) && !PyObject_IsTrue(value))
        || ((PyList_CheckExact(value) || PyDict_CheckExact(value)) && !PyObject_Size(value));
}

static PyObject *dump_request(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    int64_t began = monotonic_ns();
    PyObject *request = args[1];
    OWNED watch = find_by_id(watches, args[0]);
    OWNED extras = LOAD(watch, watch) ? CALL(extra_values, request) : NULL;
    int is_plain = extras != NULL && PyTuple_Check(extras);
    for (Py_ssize_t at = 0; is_plain && at < PyTuple_GET_SIZE(extras); at++) is_plain = is_absent(PyTuple_GET_ITEM(extras, at));
    OWNED id = is_plain ? ATTRIBUTE(request, request_id) : NULL;
    OWNED requests = id == NULL ? NULL : ATTRIBUTE(args[0], requests);
    if (requests != NULL && PySequence_Contains(requests, id) == 0) {
        OWNED tokens = ATTRIBUTE(request, prompt_token_ids);
        OWNED prompt = tokens == NULL || PyList_CheckExact(tokens) ? Py_XNewRef(tokens) : CALL_METHOD(names.tolist, tokens);
        OWNED parameters = ATTRIBUTE(request, sampling_params);
        OWNED values = parameters == NULL ? NULL : CALL(sampling_values, parameters);
        OWNED now = wall_time();
        OWNED message = TUPLE(names.arrival, now, GET(watch, instance), id, prompt, sampling_names, values);
        if (send_all(view, TUPLE(message), began)) Py_RETURN_NONE;
    }
    return hand_over(twins.dump_request, args, count);
}

static PyObject *restate_dump(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    OWNED watch = find_by_id(watches, args[0]);
    return LOAD(watch, watch) && is_whole(view) ? Py_NewRef(watch) : hand_over(twins.restate_dump, args, count);
}

/* The token counts alone if they are in the order of the rows, as they nearly always are. Else with their ids. */
static PyObject *input_lengths(PyObject *tokens, PyObject *running, PyObject *new) {
    Py_ssize_t first_new = PyList_GET_SIZE(running), at = 0;
    if (PyDict_GET_SIZE(tokens) != first_new + PyList_GET_SIZE(new)) return Py_NewRef(tokens);
    PyObject *id;
    for (Py_ssize_t position = 0; PyDict_Next(tokens, &position, &id, NULL); at++)
        if (id != (at < first_new ? PyList_GET_ITEM(running, at) : PyTuple_GET_ITEM(PyList_GET_ITEM(new, at - first_new), 0)))
            return Py_NewRef(tokens);
    return PyDict_Values(tokens);
}

static PyObject *resumed_in(PyObject *running) {
    static PyTypeObject *without;  /* a later release's, which admits them as new */
    OWNED resumed = running == NULL || Py_TYPE(running) == without ? NULL : ATTRIBUTE(running, resumed_req_ids);
    if (resumed != NULL) return PySequence_Tuple(resumed);
    if (running != NULL && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        without = (PyTypeObject *)Py_NewRef(Py_TYPE(running));
    }
    return PyTuple_New(0);
}

static int send_step(View *view, PyObject *output) {
    int64_t began = monotonic_ns();
    OWNED running = ATTRIBUTE(output, scheduled_cached_reqs);
    OWNED resumed = resumed_in(running);
    OWNED tokens = ATTRIBUTE(output, num_scheduled_tokens);
    OWNED ids = ATTRIBUTE(running, req_ids);
    OWNED prefixes = ATTRIBUTE(running, num_computed_tokens);
    OWNED gains = ATTRIBUTE(running, new_block_ids);
    OWNED drafts = ATTRIBUTE(output, scheduled_spec_decode_tokens);
    OWNED admitted = ATTRIBUTE(output, scheduled_new_reqs);
    OWNED new = admitted == NULL ? NULL : PySequence_List(admitted);
    if (new == NULL || !PyDict_Check(tokens) || !PyDict_GET_SIZE(tokens) || !PyList_Check(ids)) return 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(new); at++) {
        PyObject *row = CALL(admission, PyList_GET_ITEM(new, at));
        if (row == NULL || PyList_SetItem(new, at, row) < 0 || !PyTuple_Check(row) || !PyTuple_GET_SIZE(row)) return 0;
    }
    OWNED lengths = input_lengths(tokens, ids, new);
    OWNED number = PyLong_FromLongLong(NUMBER(watch, scheduled) + 1);
    OWNED now = wall_time();
    OWNED message = TUPLE(names.scheduled, now, number, ids, prefixes, gains, resumed, new, lengths, drafts);
    return send_all(view, TUPLE(message), began) && SET(watch, scheduled, Py_NewRef(number)) == 0;
}

static PyObject *dump_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    if (args[4] == Py_None && LOAD(watch, args[0]) && GET(watch, has_had_sessions) == Py_False && send_step(view, args[3]))
        Py_RETURN_NONE;
    return hand_over(twins.dump_step, args, count);
}

static PyObject *await_output(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    OWNED watch = find_by_id(watches, args[0]);
    if (watch == NULL) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return !LOAD(watch, watch) || SET(watch, is_updating, Py_NewRef(Py_True)) < 0 ? NULL : Py_NewRef(watch);
}

static int send_output(View *view, PyObject *step, PyObject *by_client) {
    int64_t began = monotonic_ns();
    if (integer(ATTRIBUTE(step, total_num_scheduled_tokens)) <= 0 || !PyDict_Check(by_client)) return 0;
    OWNED ids = PyList_New(0);
    OWNED tokens = PyList_New(0);
    PyObject *of_client;
    for (Py_ssize_t position = 0; PyDict_Next(by_client, &position, NULL, &of_client);) {
        OWNED kept = Py_NewRef(of_client);
        OWNED outputs = ATTRIBUTE(kept, outputs);
        if (outputs == NULL || !PyList_Check(outputs)) return 0;
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(outputs); at++) {
            OWNED output = Py_NewRef(PyList_GET_ITEM(outputs, at));
            OWNED id = PyObject_GetAttr(output, names.request_id);
            OWNED gained = id == NULL ? NULL : PyObject_GetAttr(output, names.new_token_ids);
            if (gained == NULL || PyList_Append(ids, id) < 0 || PyList_Append(tokens, gained) < 0) return 0;
        }
    }
    OWNED number = PyLong_FromLongLong(NUMBER(watch, completed) + 1);
    OWNED now = wall_time();
    OWNED sampled = TUPLE(names.sampled, now, number, ids, tokens);
    OWNED messages = sampled == NULL ? NULL : PyList_New(0);
    if (messages == NULL || PyList_Append(messages, sampled) < 0) return 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(GET(watch, ended)); at++) {
        OWNED request = Py_NewRef(PyList_GET_ITEM(GET(watch, ended), at));
        OWNED reason = finish_reason(request);
        OWNED id = ATTRIBUTE(request, request_id);
        OWNED ended = TUPLE(names.ended, now, id, reason);
        if (ended == NULL || PyList_Append(messages, ended) < 0) return 0;
    }
    return send_all(view, Py_NewRef(messages), began) && SET(watch, completed, Py_NewRef(number)) == 0
        && SET(watch, is_updating, Py_NewRef(Py_False)) == 0;
}

static PyObject *dump_output(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    if (args[4] != Py_None || !LOAD(watch, args[0]) || !send_output(view, args[2], args[3]))
        return hand_over(twins.dump_output, args, count);
    return clear(GET(watch, ended)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *dump_end(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    OWNED watch = find_by_id(watches, args[0]);
    if (!LOAD(watch, watch) || GET(watch, is_updating) == Py_False) return hand_over(twins.dump_end, args, count);
    return PyList_Append(GET(watch, ended), args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *dump_failure(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    return args[4] == Py_None ? Py_NewRef(Py_None) : hand_over(twins.dump_failure, args, count);
}

static PyObject *take_dump_nanoseconds(PyObject *module, PyObject *_) {
    int64_t spent = nanoseconds;
    nanoseconds = 0;
    return PyLong_FromLongLong(spent);
}

static PyObject *bind_dump(PyObject *module, PyObject *args) {
    PyObject *given[OWNER_COUNT];
    if (!begin_binding(&bound, args) || !PyArg_ParseTuple(
            args, "(OOO)(O!OOOO)(OOOOOO)", &given[0], &given[1], &given[2], &PyDict_Type, &watches, &admission,
            &sampling_names, &sampling_values, &extra_values, &twins.dump_request, &twins.restate_dump,
            &twins.dump_step, &twins.dump_output, &twins.dump_end, &twins.dump_failure))
        return NULL;
    return finish_binding(args, given);
}

PyMethodDef dump_functions[] = {
    READER(dump_request), READER(restate_dump), READER(dump_step), READER(await_output), READER(dump_output),
    READER(dump_end), READER(dump_failure),
    {"put_message", put_message, METH_VARARGS},
    {"take_dump_nanoseconds", take_dump_nanoseconds, METH_NOARGS},
    {"bind_dump", bind_dump, METH_VARARGS},
    {NULL},
};
