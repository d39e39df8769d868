/* The ordinary calls into a vLLM scheduler: requests arrive, are admitted, grow and end, and nothing else happens.

   Each reader first checks that this is so, and if not hands the call to its twin in engines/vllm/per_step.py. Both
   work on the same Python objects. Here an event is a tuple of its tag and its fields, which is written alike. */
#include "speedups.h"

#define SLOTS(X) \
    X(0, watch, engine) X(0, watch, unwritten) X(0, watch, batch) X(0, watch, gauges) X(0, watch, live) \
    X(0, watch, scheduled_steps) X(0, watch, completed_steps) X(0, watch, next_fill) X(0, watch, epoch) \
    X(0, watch, cache) X(0, watch, ended) X(0, watch, prefilling) X(0, watch, needs_review) X(1, cache, pool) \
    X(1, cache, freed) X(1, cache, holders) X(1, cache, first_table) X(2, pool, cached) X(2, pool, suspects) \
    X(2, pool, queue) X(2, pool, usable) X(2, pool, reserved) X(0, watch, passed_over) X(0, watch, held) \
    X(0, watch, hashing)
#define NAMES(X) \
    X(num_scheduled_tokens) X(total_num_scheduled_tokens) X(scheduled_new_reqs) X(scheduled_cached_reqs) X(req_id) \
    X(req_ids) X(block_ids) X(new_block_ids) X(running) X(requests) X(num_free_blocks) X(outputs) X(new_token_ids) \
    X(request_id) X(num_computed_tokens) X(num_tokens) X(num_prompt_tokens) X(num_output_tokens) X(max_tokens) \
    X(pooling_params) X(resumable) X(block_id) X(block_hash) X(ref_cnt) X(review) X(device) \
    X(queues) X(text_completion) X(note_held) X(block_hashes) X(skip_reading_prefix_cache) X(prefix_cache_hit_limit)
#include "bound.h"

static struct { PyObject *added, *scheduled, *updated, *freeing, *suspect; } twins;
static struct { PyObject *queued, *admitted, *scheduled, *completed, *finished, *blocks, *pool, *queues, *hashed; } tags;
static struct { const char *key; Py_ssize_t length; long long mask; } digest;
static PyObject *bound, *watches, *pool_counts, *update_guard, *abort_guard, *record_in_python, *empty;

#define EVENT(kind, ...) TUPLE(tags.kind, GET(watch, engine), __VA_ARGS__)
#define RECORD(kind, ...) add_event(watch, NULL, EVENT(kind, __VA_ARGS__))

/* It takes the event's reference. A gauge is also kept under its subject, for snapshots. */
static int add_event(PyObject *watch, PyObject *subject, PyObject *made) {
    OWNED event = made;
    if (event == NULL || (subject != NULL && PyDict_SetItem(GET(watch, gauges), subject, event) < 0)) return -1;
    return PyList_Append(GET(watch, unwritten), event);
}

static int add_to(PyObject **slot, long long change) {
    PyObject *sum = PyLong_FromLongLong(PyLong_AsLongLong(*slot) + change);
    if (sum == NULL) return -1;
    Py_SETREF(*slot, sum);
    return 0;
}

static PyObject *flush(PyObject *watch) {
    PyObject *events = GET(watch, unwritten);
    if (!PyList_GET_SIZE(events) || append_to_journal(events)) return clear(events) < 0 ? NULL : Py_NewRef(Py_None);
    OWNED arguments = PyList_AsTuple(events);
    return arguments == NULL || clear(events) < 0 ? NULL : PyObject_Call(record_in_python, arguments, NULL);
}

/* `gained` is how many more requests hold blocks than at the last call. */
static int is_ordinary(PyObject *watch, Py_ssize_t gained) {
    if (watch == NULL || GET(watch, needs_review) != Py_False) return 0;
    PyObject *cache = GET(watch, cache);
    return PyObject_Size(GET(cache, first_table)) == PySet_GET_SIZE(GET(cache, holders)) + gained
        && monotonic_ns() < NUMBER(watch, next_fill) && (long long)journal_epoch() == NUMBER(watch, epoch);
}

/* The review has found that every request is either running or waiting. Returns how many run. */
static Py_ssize_t count_queues(PyObject *watch, PyObject *scheduler) {
    Py_ssize_t count = length(ATTRIBUTE(scheduler, running));
    if (count <= 0) return count;
    OWNED running = PyLong_FromSsize_t(count);
    OWNED waiting = PyLong_FromLongLong(NUMBER(watch, live) - count);
    return add_event(watch, names.queues, EVENT(queues, running, waiting)) < 0 ? -1 : count;
}

static int count_pool(PyObject *watch, PyObject *pool) {
    PyObject *suspects = GET(pool, suspects);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(suspects); at++) {
        OWNED block = Py_NewRef(PyList_GET_ITEM(suspects, at));
        OWNED id = ATTRIBUTE(block, block_id);
        OWNED hash = integer(ATTRIBUTE(block, ref_cnt)) ? Py_NewRef(Py_None) : ATTRIBUTE(block, block_hash);
        if (PyErr_Occurred() || (hash == Py_None ? PySet_Discard : PySet_Add)(GET(pool, cached), id) < 0) return -1;
    }
    long long unused = clear(suspects) < 0 ? -1 : integer(ATTRIBUTE(GET(pool, queue), num_free_blocks));
    OWNED active = PyLong_FromLongLong(NUMBER(pool, usable) - unused);
    OWNED cached = PyLong_FromSsize_t(PySet_GET_SIZE(GET(pool, cached)));
    OWNED free = PyLong_FromLongLong(unused - PySet_GET_SIZE(GET(pool, cached)));
    return add_event(watch, names.device, EVENT(pool, names.device, active, cached, free, GET(pool, reserved)));
}

static int blocks_changed(PyObject *watch, PyObject *grown, PyObject *tables) {
    PyObject *cache = GET(watch, cache), *pool = GET(cache, pool);
    if (PyDict_GET_SIZE(grown) || PyDict_GET_SIZE(tables) || PyList_GET_SIZE(GET(cache, freed))) {
        OWNED freed = PyList_AsTuple(GET(cache, freed));
        if (RECORD(blocks, grown, tables, freed) < 0 || clear(GET(cache, freed)) < 0) return -1;
    } else if (!PyList_GET_SIZE(GET(pool, suspects)))
        return 0;
    return count_pool(watch, pool);
}

static int allocated(PyObject *watch, PyObject *into, PyObject *id, PyObject *table) {
    PyObject *cache = GET(watch, cache), *pool = GET(cache, pool);
    if (id == NULL || table == NULL || !PyTuple_Check(table)) return unexpected(id == NULL ? NULL : table);
    for (Py_ssize_t group = 0; group < PyTuple_GET_SIZE(table); group++) {
        PyObject *blocks = PyTuple_GET_ITEM(table, group);
        if (!PyList_Check(blocks)) return unexpected(blocks);
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(blocks); at++)
            if (PySet_Discard(GET(pool, cached), PyList_GET_ITEM(blocks, at)) < 0) return -1;
    }
    return PyDict_SetItem(into, id, table);
}

/* Nothing that this changes would mislead the twin. */
static int read_tables(PyObject *watch, PyObject *output, PyObject *admitted, PyObject *grown, PyObject *tables) {
    OWNED running = ATTRIBUTE(output, scheduled_cached_reqs);
    OWNED ids = ATTRIBUTE(running, req_ids);
    OWNED gains = ATTRIBUTE(running, new_block_ids);
    if (gains == NULL || !PyList_Check(gains)) return unexpected(gains);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(gains); at++) {
        if (PyList_GET_ITEM(gains, at) == Py_None) continue;
        OWNED table = Py_NewRef(PyList_GET_ITEM(gains, at));
        OWNED id = PySequence_GetItem(ids, at);
        if (allocated(watch, grown, id, table) < 0) return -1;
    }
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(admitted); at++) {
        OWNED new = Py_NewRef(PyList_GET_ITEM(admitted, at));
        OWNED id = ATTRIBUTE(new, req_id);
        OWNED table = ATTRIBUTE(new, block_ids);
        if (allocated(watch, tables, id, table) < 0) return -1;
    }
    return 0;
}

/* `prefixes._hit_limit`. */
static PyObject *hit_limit(PyObject *request) {
    OWNED skips = ATTRIBUTE(request, skip_reading_prefix_cache);
    PyErr_Clear();
    PyObject *limit = skips == Py_True ? PyLong_FromLong(0) : ATTRIBUTE(request, prefix_cache_hit_limit);
    PyErr_Clear();
    return limit == NULL ? Py_NewRef(Py_None) : limit;
}

/* `prefixes.record`. Hashes that are not as expected give no digests, and their tokens miss for another reason. */
static int record_hashes(PyObject *watch, PyObject *request, PyObject *id, int is_output) {
    PyObject *hashing = GET(watch, hashing);
    if (hashing == Py_None) return 0;
    Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GET_ITEM(hashing, 0)), stride = PyLong_AsSsize_t(PyTuple_GET_ITEM(hashing, 1));
    Py_ssize_t in_prompt = integer(ATTRIBUTE(request, num_prompt_tokens)) / size;
    OWNED hashes = ATTRIBUTE(request, block_hashes);
    if (hashes == NULL || !PyList_Check(hashes)) return PyErr_Clear(), 0;
    Py_ssize_t first = is_output ? in_prompt : 0, end = PyList_GET_SIZE(hashes) / stride;
    if (!is_output && end > in_prompt) end = in_prompt;
    if (end <= first && first) return 0;
    OWNED digests = PyList_New(0);
    char keyed[128];
    memcpy(keyed, digest.key, digest.length);
    for (Py_ssize_t at = first; digests != NULL && at < end && (at + 1) * stride <= PyList_GET_SIZE(hashes); at++) {
        PyObject *hash = PyList_GET_ITEM(hashes, (at + 1) * stride - 1);
        if (!PyBytes_Check(hash) || digest.length + PyBytes_GET_SIZE(hash) > (Py_ssize_t)sizeof keyed) return 0;
        memcpy(keyed + digest.length, PyBytes_AS_STRING(hash), PyBytes_GET_SIZE(hash));
        OWNED made = PyLong_FromLongLong(PyHash_GetFuncDef()->hash(keyed, digest.length + PyBytes_GET_SIZE(hash)) & digest.mask);
        if (made == NULL || PyList_Append(digests, made) < 0) return -1;
    }
    if (digests == NULL) return -1;
    OWNED limit = is_output ? Py_NewRef(Py_None) : hit_limit(request);
    OWNED position = PyLong_FromSsize_t(first);
    return RECORD(hashed, id, position, digests, limit);
}

/* `Watch.admit`, for those that have `tables`. */
static long long admit(PyObject *watch, PyObject *scheduler, PyObject *tokens, PyObject *tables, PyObject *prefills) {
    PyObject *id, *cache = GET(watch, cache);
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &id, NULL);)
        if (PySet_Add(GET(watch, prefilling), id) < 0 || PySet_Add(GET(cache, holders), id) < 0) return -1;
    if (!PySet_GET_SIZE(GET(watch, prefilling))) return 0;
    OWNED prefilling = PySequence_List(GET(watch, prefilling));
    OWNED requests = ATTRIBUTE(scheduler, requests);
    long long prefill = 0;
    for (Py_ssize_t at = 0; requests != NULL && at < PyList_GET_SIZE(prefilling); at++) {
        if (PyDict_Contains(tokens, id = PyList_GET_ITEM(prefilling, at)) != 1) continue;
        long long count = integer(PyObject_GetItem(tokens, id));
        OWNED request = PyObject_GetItem(requests, id);
        long long computed = integer(ATTRIBUTE(request, num_computed_tokens));
        long long beyond_prompt = computed - integer(ATTRIBUTE(request, num_tokens));
        if (PyErr_Occurred() || (beyond_prompt >= 0 && PySet_Discard(GET(watch, prefilling), id) < 0)) return -1;
        long long own = count - (beyond_prompt > 0 ? beyond_prompt : 0);
        OWNED counted = PyLong_FromLongLong(own);
        if (counted == NULL || PyDict_SetItem(prefills, id, counted) < 0) return -1;
        prefill += own;
        if (PyDict_Contains(tables, id) != 1) continue;
        OWNED step = PyLong_FromLongLong(NUMBER(watch, scheduled_steps) + 1);
        OWNED cached = PyLong_FromLongLong(computed - count);
        OWNED prompt = ATTRIBUTE(request, num_prompt_tokens);
        if (PyErr_Occurred() || record_hashes(watch, request, id, 0) < 0 || RECORD(admitted, id, step, cached, prompt) < 0) return -1;
    }
    return PyErr_Occurred() ? -1 : prefill;
}

static int step_scheduled(PyObject *watch, PyObject *tokens, long long prefill_tokens, long long total, PyObject *began,
                          PyObject *prefills) {
    OWNED joined = PyList_New(0);
    OWNED left = PyList_New(0);
    OWNED batch = Py_NewRef(GET(watch, batch));
    PyObject *id;
    if (PyErr_Occurred()) return -1;
    for (Py_ssize_t position = 0; PyDict_Next(tokens, &position, &id, NULL);) {
        Py_ssize_t before = PySet_GET_SIZE(batch);
        if (PySet_Add(batch, id) < 0 || (PySet_GET_SIZE(batch) > before && PyList_Append(joined, id) < 0)) return -1;
    }
    OWNED members = PySet_GET_SIZE(batch) > PyDict_GET_SIZE(tokens) ? PySequence_List(batch) : NULL;
    for (Py_ssize_t at = 0; members != NULL && PySet_GET_SIZE(batch) > PyDict_GET_SIZE(tokens); at++) {
        int stays = (id = PyList_GetItem(members, at)) == NULL ? -1 : PyDict_Contains(tokens, id);
        if (stays < 0 || (!stays && (PyList_Append(left, id) < 0 || PySet_Discard(batch, id) < 0))) return -1;
    }
    OWNED size = PyLong_FromSsize_t(PyDict_GET_SIZE(tokens));
    OWNED prefill = PyLong_FromLongLong(prefill_tokens);
    OWNED decode = PyLong_FromLongLong(total - prefill_tokens);
    if (add_to(&GET(watch, scheduled_steps), 1) < 0) return -1;
    return RECORD(scheduled, GET(watch, scheduled_steps), size, joined, left, prefill, decode, began, prefills);
}

static int note_held(PyObject *watch, PyObject *scheduler) {
    if (!PyObject_Size(GET(watch, passed_over)) && !PyObject_Size(GET(watch, held))) return 0;
    OWNED noted = PyErr_Occurred() ? NULL : CALL_METHOD(names.note_held, watch, scheduler);
    return noted == NULL ? -1 : 0;
}

static PyObject *scheduled(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 5)) return NULL;
    PyObject *scheduler = args[1], *output = args[4] == Py_None ? args[3] : NULL;
    OWNED watch = find_by_id(watches, scheduler);
    OWNED tokens = ATTRIBUTE(output, num_scheduled_tokens);
    OWNED admitted = ATTRIBUTE(output, scheduled_new_reqs);
    long long total = integer(ATTRIBUTE(output, total_num_scheduled_tokens));
    OWNED grown = PyDict_New();
    OWNED tables = PyDict_New();
    OWNED prefills = PyDict_New();
    if (PyErr_Occurred() || total <= 0 || !PyDict_Check(tokens) || !PyList_Check(admitted)
        || !is_ordinary(watch, PyList_GET_SIZE(admitted)) || PyList_GET_SIZE(GET(watch, ended))
        || read_tables(watch, output, admitted, grown, tables) < 0)
        return hand_over(twins.scheduled, args, count);
    long long prefill = admit(watch, scheduler, tokens, tables, prefills);
    if (prefill < 0 || step_scheduled(watch, tokens, prefill, total, args[0], prefills) < 0
        || blocks_changed(watch, grown, tables) < 0 || (PyDict_GET_SIZE(tables) && count_queues(watch, scheduler) < 0)
        || note_held(watch, scheduler) < 0) {
        Py_SETREF(GET(watch, needs_review), Py_NewRef(Py_True));
        return NULL;
    }
    return flush(watch);
}

/* Adds up the tokens, and who got them. Given `without`, it also takes those requests out of that. */
static int count_outputs(PyObject *by_client, Py_ssize_t *tokens, Py_ssize_t *served, PyObject *without) {
    PyObject *of_client;
    if (!PyDict_Check(by_client)) return unexpected(by_client);
    *tokens = *served = 0;
    for (Py_ssize_t position = 0; PyDict_Next(by_client, &position, NULL, &of_client);) {
        OWNED outputs = ATTRIBUTE(of_client, outputs);
        if (outputs == NULL || !PyList_Check(outputs)) return unexpected(outputs);
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(outputs); at++) {
            OWNED output = Py_NewRef(PyList_GET_ITEM(outputs, at));
            Py_ssize_t gained = length(PyObject_GetAttr(output, names.new_token_ids));
            if (gained < 0) return -1;
            *tokens += gained, *served += gained > 0;
            if (gained && without != NULL) {
                OWNED id = ATTRIBUTE(output, request_id);
                if (id == NULL || PySet_Discard(without, id) < 0) return -1;
            }
        }
    }
    return 0;
}

static int step_completed(PyObject *watch, PyObject *step, PyObject *by_client, PyObject *arrived) {
    OWNED batch = ATTRIBUTE(step, num_scheduled_tokens);
    Py_ssize_t size = length(Py_XNewRef(batch)), tokens, served;
    if (size <= 0) return (int)size;
    if (count_outputs(by_client, &tokens, &served, NULL) < 0) return -1;
    OWNED without = served == size ? NULL : PySet_New(batch);
    if (served != size && (without == NULL || count_outputs(by_client, &tokens, &served, without) < 0)) return -1;
    OWNED ids = without == NULL ? Py_NewRef(empty) : PySequence_Tuple(without);
    OWNED total = PyLong_FromSsize_t(tokens);
    if (add_to(&GET(watch, completed_steps), 1) < 0) return -1;
    return RECORD(completed, GET(watch, completed_steps), total, ids, arrived);
}

PyObject *finish_reason(PyObject *request) {
    static PyObject *method, *last_reason, *last_text;  /* an enum's `str` is Python */
    if (PyErr_Occurred() || (method == NULL && (method = PyUnicode_InternFromString("get_finished_reason")) == NULL))
        return NULL;
    OWNED reason = CALL_METHOD(method, request);
    if (reason == NULL || reason == last_reason) return reason == NULL ? NULL : Py_NewRef(last_text);
    PyObject *text = PyObject_Str(reason);
    if (text == NULL) return NULL;
    OWNED text_before = last_text;
    OWNED reason_before = last_reason;
    last_text = Py_NewRef(text), last_reason = Py_NewRef(reason);
    return text;
}

static int record_ends(PyObject *watch) {
    PyObject *cache = GET(watch, cache);
    OWNED ended = PyList_AsTuple(GET(watch, ended));
    OWNED grown = PyDict_New();
    OWNED tables = PyDict_New();
    OWNED ends = PyList_New(0);
    for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyTuple_GET_SIZE(ended); at++) {
        PyObject *request = PyTuple_GET_ITEM(ended, at);
        OWNED reason = finish_reason(request);
        OWNED id = ATTRIBUTE(request, request_id);
        OWNED outputs = ATTRIBUTE(request, num_output_tokens);
        OWNED computed = ATTRIBUTE(request, num_computed_tokens);
        OWNED end = EVENT(finished, id, reason, outputs, computed);
        if (end == NULL || record_hashes(watch, request, id, 1) < 0) return -1;
        if (PyList_Append(ends, end) < 0 || PyDict_SetItem(tables, id, empty) < 0) return -1;
    }
    if (PyErr_Occurred() || blocks_changed(watch, grown, tables) < 0) return -1;
    PyObject *id;
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &id, NULL);)
        if (PySet_Discard(GET(cache, holders), id) < 0 || PySet_Discard(GET(watch, batch), id) < 0
            || PySet_Discard(GET(watch, prefilling), id) < 0)
            return -1;
    if (add_to(&GET(watch, live), -PyList_GET_SIZE(ends)) < 0 || clear(GET(watch, ended)) < 0) return -1;
    return PyList_SetSlice(GET(watch, unwritten), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, ends);
}

static PyObject *updated(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 5)) return NULL;
    PyObject *scheduler = args[1];
    OWNED watch = find_by_id(watches, scheduler);
    if (watch == NULL || args[4] != Py_None || step_completed(watch, args[2], args[3], args[0]) < 0)
        return hand_over(twins.updated, args, count);
    Py_ssize_t ended = PyList_GET_SIZE(GET(watch, ended));
    if (is_ordinary(watch, -ended)) {
        PyObject *cache = GET(watch, cache), *pool = GET(cache, pool);
        if (!ended && !PyList_GET_SIZE(GET(pool, suspects)) && !PyList_GET_SIZE(GET(cache, freed))) return flush(watch);
        /* With none left running, only the engine can say whether it rests. */
        if (length(ATTRIBUTE(scheduler, requests)) == NUMBER(watch, live) - ended && record_ends(watch) == 0
            && count_queues(watch, scheduler) > 0)
            return flush(watch);
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return CALL_METHOD(names.review, watch, scheduler);
}

static PyObject *added(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 5)) return NULL;
    PyObject *scheduler = args[1], *request = args[2];
    OWNED watch = find_by_id(watches, scheduler);
    if (watch == NULL || GET(watch, needs_review) != Py_False || length(ATTRIBUTE(scheduler, running)) <= 0
        || length(ATTRIBUTE(scheduler, requests)) != NUMBER(watch, live) + 1)
        return hand_over(twins.added, args, count);
    OWNED id = ATTRIBUTE(request, request_id);
    OWNED prompt = ATTRIBUTE(request, num_prompt_tokens);
    OWNED most = ATTRIBUTE(request, max_tokens);
    OWNED pooling = ATTRIBUTE(request, pooling_params);
    OWNED is_session = ATTRIBUTE(request, resumable);
    if (pooling != Py_None || is_session != Py_False) return hand_over(twins.added, args, count);
    if (RECORD(queued, id, names.text_completion, prompt, most) < 0 || add_to(&GET(watch, live), 1) < 0) return NULL;
    return count_queues(watch, scheduler) < 0 ? NULL : flush(watch);
}

static PyObject *freeing(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    OWNED watch = find_by_id(watches, args[0]);
    OWNED id = ATTRIBUTE(args[1], request_id);
    if (watch == NULL || id == NULL || !is_guard_active(update_guard) || !is_guard_active(abort_guard))
        return hand_over(twins.freeing, args, count);
    return PyList_Append(GET(watch, ended), args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *suspect(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *blocks = args[1];
    if (!PyList_CheckExact(blocks) && !PyTuple_CheckExact(blocks)) return hand_over(twins.suspect, args, count);
    if (Py_SIZE(blocks) == 0) Py_RETURN_NONE;
    OWNED pool = find_by_id(pool_counts, args[0]);
    PyObject *first = PySequence_Fast_GET_ITEM(blocks, 0);
    if (pool == NULL || PyList_Check(first) || PyTuple_Check(first)) return hand_over(twins.suspect, args, count);
    return PyList_SetSlice(GET(pool, suspects), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, blocks) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *bind_scheduler(PyObject *module, PyObject *args) {
    PyObject *kinds[3];
    if (!PyArg_ParseTuple(
            args, "(OOO)(O!O!OOOy#L)(OOOOOOOOO)(OOOOO)", &kinds[0], &kinds[1], &kinds[2], &PyDict_Type, &watches, &PyDict_Type,
            &pool_counts, &update_guard, &abort_guard, &record_in_python, &digest.key, &digest.length, &digest.mask,
            &tags.queued, &tags.admitted, &tags.scheduled,
            &tags.completed, &tags.finished, &tags.blocks, &tags.pool, &tags.queues, &tags.hashed, &twins.added, &twins.scheduled,
            &twins.updated, &twins.freeing, &twins.suspect))
        return NULL;
    Py_XSETREF(bound, Py_NewRef(args));  /* it keeps all of these alive */
    return (empty = PyTuple_New(0)) == NULL ? NULL : bind_slots_and_names(kinds);
}

PyMethodDef scheduler_functions[] = {
    READER(added), READER(scheduled), READER(updated), READER(freeing), READER(suspect),
    {"bind_scheduler", bind_scheduler, METH_VARARGS},
    {NULL},
};
