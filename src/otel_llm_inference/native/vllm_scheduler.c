/* The ordinary calls into a vLLM scheduler: requests arrive, are admitted, grow and end, and nothing else happens.
   With a KV connector, that means too that no request waits for blocks to be loaded or keeps them for a store.

   Each reader first checks that this is so, and if not hands the call to its twin in engines/vllm/core/per_step.py.
   Both work on the same Python objects. Here an event is a tuple of its tag and its fields, which is written alike. */
#include "speedups.h"

#define OWNERS(X) X(watch) X(cache) X(pool)
#define SLOTS(X) \
    X(watch, engine, NULL) X(watch, unwritten, &PyList_Type) X(watch, batch, &PySet_Type) X(watch, gauges, &PyDict_Type) \
    X(watch, live, &PyLong_Type) X(watch, scheduled_steps, &PyLong_Type) X(watch, completed_steps, &PyLong_Type) \
    X(watch, next_fill, &PyLong_Type) X(watch, epoch, &PyLong_Type) X(watch, cache, NULL) X(watch, ended, &PyList_Type) \
    X(watch, prefilling, &PySet_Type) X(watch, needs_review, NULL) X(watch, passed_over, NULL) X(watch, held, NULL) \
    X(watch, hashing, NULL) X(watch, plain_options, NULL) X(watch, draft_counts, &PyDict_Type) \
    X(cache, pool, NULL) X(cache, freed, &PyList_Type) X(cache, holders, &PySet_Type) \
    X(cache, first_table, &PyDict_Type) X(cache, has_connector, NULL) X(cache, host, NULL) \
    X(pool, is_cached, &PyByteArray_Type) X(pool, cached, &PyLong_Type) \
    X(pool, suspects, &PyList_Type) X(pool, queue, NULL) X(pool, usable, &PyLong_Type) X(pool, reserved, NULL)
#define NAMES(X) \
    X(num_scheduled_tokens) X(total_num_scheduled_tokens) X(scheduled_new_reqs) X(scheduled_cached_reqs) X(req_id) \
    X(req_ids) X(block_ids) X(new_block_ids) X(running) X(requests) X(num_free_blocks) X(outputs) X(new_token_ids) \
    X(request_id) X(num_computed_tokens) X(num_tokens) X(num_prompt_tokens) X(num_output_tokens) X(max_tokens) \
    X(pooling_params) X(resumable) X(priority) X(block_id) X(block_hash) X(ref_cnt) X(review) X(device) \
    X(queues) X(text_completion) X(note_held) X(block_hashes) X(skip_reading_prefix_cache) X(prefix_cache_hit_limit) \
    X(prompt_token_ids) X(cache_salt) X(lora_request) X(prompt_embeds) X(mm_features) X(shared_prefix_boundary) X(sample) \
    X(sampling_params) X(scheduled_encoder_inputs) X(note_encoded) X(ignore_eos) X(min_tokens) X(read_host) \
    X(failed_recving_kv_req_ids) X(resumed_req_ids) X(loaded_tokens) X(kv_transfer_params)
#include "bound.h"
enum { MAX_KEYED_BYTES = 128 };

static struct { PyObject *added, *scheduled, *updated, *freeing, *suspect; } twins;
static struct { PyObject *queued, *admitted, *scheduled, *completed, *finished, *blocks, *pool, *queues, *hashed; } tags;
static struct { PyObject *key, *tables; long long mask; } digest;
static Py_ssize_t max_change_ids;
static PyObject *watches, *pool_counts, *update_guard, *abort_guard, *record_in_python, *empty;

#define EVENT(kind, ...) TUPLE(tags.kind, GET(watch, engine), __VA_ARGS__)
#define RECORD(kind, ...) add_event(view, NULL, EVENT(kind, __VA_ARGS__))

/* It takes the event's reference. A gauge is also kept under its subject, for snapshots. */
static int add_event(View *view, PyObject *subject, PyObject *made) {
    OWNED event = made;
    if (event == NULL || (subject != NULL && PyDict_SetItem(GET(watch, gauges), subject, event) < 0)) return -1;
    return PyList_Append(GET(watch, unwritten), event);
}

static PyObject *flush(View *view) {
    PyObject *events = GET(watch, unwritten);
    if (!PyList_GET_SIZE(events) || append_to_journal(events)) return clear(events) < 0 ? NULL : Py_NewRef(Py_None);
    OWNED arguments = PyList_AsTuple(events);
    return arguments == NULL || clear(events) < 0 ? NULL : PyObject_Call(record_in_python, arguments, NULL);
}

/* The tokens and the hashes of a stretch that has a digest. The twin reports any that are not two positive numbers. */
static int read_hashing(View *view, Py_ssize_t *size, Py_ssize_t *stride) {
    PyObject *hashing = GET(watch, hashing);
    if (!PyTuple_Check(hashing) || PyTuple_GET_SIZE(hashing) != 2) return 0;
    *size = PyLong_AsSsize_t(PyTuple_GET_ITEM(hashing, 0));
    return *size > 0 && (*stride = PyLong_AsSsize_t(PyTuple_GET_ITEM(hashing, 1))) > 0;
}

/* It is None after any error, since the figures of the prefix cache must not stop the whole hook. */
static PyObject *attribute_or_none(PyObject *request, PyObject *name) {
    PyObject *value = attribute(request, name);
    PyErr_Clear();
    return value == NULL ? Py_NewRef(Py_None) : value;
}

static int has_connector(View *view) { return GET(cache, has_connector) != Py_False; }

/* `gained` is how many more requests hold blocks than at the last call. It loads the cache and the pool. */
static int is_ordinary(View *view, PyObject *scheduler, Py_ssize_t gained) {
    Py_ssize_t size, stride;
    return GET(watch, needs_review) == Py_False && LOAD(cache, GET(watch, cache)) && LOAD(pool, GET(cache, pool))
        && PyDict_GET_SIZE(GET(cache, first_table)) == PySet_GET_SIZE(GET(cache, holders)) + gained
        && monotonic_ns() < NUMBER(watch, next_fill) && (long long)journal_epoch() == NUMBER(watch, epoch)
        && (!gained || GET(watch, hashing) == Py_None || read_hashing(view, &size, &stride))
        && (!has_connector(view) || !length(ATTRIBUTE(scheduler, failed_recving_kv_req_ids)));
}

/* A request holds its blocks from the start of a load, so the count of holders does not show that it joins a batch. */
static int joins_after_load(View *view, PyObject *output, PyObject *tables) {
    if (!has_connector(view)) return 0;
    PyObject *id;
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &id, NULL);)
        if (PySet_Contains(GET(cache, holders), id)) return 1;
    OWNED running = ATTRIBUTE(output, scheduled_cached_reqs);
    /* Newer releases list a resumed request among the new ones. */
    return running == NULL || (PyObject_HasAttr(running, names.resumed_req_ids) && length(ATTRIBUTE(running, resumed_req_ids)));
}

/* The review has found that every request is either running or waiting. Returns how many run. */
static Py_ssize_t count_queues(View *view, PyObject *scheduler) {
    Py_ssize_t count = length(ATTRIBUTE(scheduler, running));
    if (count <= 0) return count;
    OWNED running = PyLong_FromSsize_t(count);
    OWNED waiting = PyLong_FromLongLong(NUMBER(watch, live) - count);
    return add_event(view, names.queues, EVENT(queues, running, waiting)) < 0 ? -1 : count;
}

/* Returns by how much the number of cached blocks has changed. On an error that is 0, with an exception. */
static int mark_cached(View *view, PyObject *block_id, int is_cached) {
    Py_ssize_t id = block_id == NULL || PyErr_Occurred() ? -1 : PyLong_AsSsize_t(block_id);
    if (id < 0 || id >= PyByteArray_GET_SIZE(GET(pool, is_cached))) {
        if (!PyErr_Occurred()) PyErr_Format(PyExc_IndexError, "the pool has no block %zd", id);
        return 0;
    }
    char *mark = PyByteArray_AS_STRING(GET(pool, is_cached)) + id;
    int change = is_cached - (*mark != 0);
    *mark = (char)is_cached;
    return change;
}

static int add_to_cached(View *view, int change) { return change ? ADD(pool, cached, change) : PyErr_Occurred() ? -1 : 0; }

static int count_pool(View *view) {
    PyObject *suspects = GET(pool, suspects);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(suspects); at++) {
        OWNED block = Py_NewRef(PyList_GET_ITEM(suspects, at));
        OWNED id = ATTRIBUTE(block, block_id);
        OWNED hash = integer(ATTRIBUTE(block, ref_cnt)) ? Py_NewRef(Py_None) : ATTRIBUTE(block, block_hash);
        if (add_to_cached(view, mark_cached(view, id, hash != Py_None)) < 0) return -1;
    }
    long long unused = clear(suspects) < 0 ? -1 : integer(ATTRIBUTE(GET(pool, queue), num_free_blocks));
    long long count = Py_MIN(NUMBER(pool, cached), unused);
    OWNED active = PyLong_FromLongLong(NUMBER(pool, usable) - unused);
    OWNED cached = PyLong_FromLongLong(count);
    OWNED free = PyLong_FromLongLong(unused - count);
    return add_event(view, names.device, EVENT(pool, names.device, active, cached, free, GET(pool, reserved)));
}

/* `output` is that of the step that has just been scheduled, or None after a step's result. */
static int blocks_changed(View *view, PyObject *output, PyObject *grown, PyObject *tables) {
    OWNED on_host = GET(cache, host) == Py_None ? NULL
        : CALL_METHOD(names.read_host, OBJECT(cache), output, output == Py_None ? empty : tables);
    Py_ssize_t copied = on_host == NULL ? 0 : PyObject_Size(on_host);
    if (PyErr_Occurred()) return -1;
    if (PyDict_GET_SIZE(grown) || PyDict_GET_SIZE(tables) || PyList_GET_SIZE(GET(cache, freed)) || copied) {
        OWNED freed = PyList_AsTuple(GET(cache, freed));
        int result = copied ? RECORD(blocks, grown, tables, freed, on_host) : RECORD(blocks, grown, tables, freed);
        if (result < 0 || clear(GET(cache, freed)) < 0) return -1;
    } else if (!PyList_GET_SIZE(GET(pool, suspects)))
        return 0;
    return count_pool(view);
}

/* `room` is how many more ids the record can take. The twin gives longer tables by their sizes. */
static int allocated(View *view, PyObject *into, PyObject *id, PyObject *table, Py_ssize_t *room) {
    if (id == NULL || table == NULL || !PyTuple_Check(table)) return unexpected(id == NULL ? NULL : table);
    for (Py_ssize_t group = 0; group < PyTuple_GET_SIZE(table); group++) {
        PyObject *blocks = PyTuple_GET_ITEM(table, group);
        if (!PyList_Check(blocks) || (*room -= PyList_GET_SIZE(blocks)) < 0) return unexpected(blocks);
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(blocks); at++)
            if (add_to_cached(view, mark_cached(view, PyList_GET_ITEM(blocks, at), 0)) < 0) return -1;
    }
    return PyDict_SetItem(into, id, table);
}

/* Nothing that this changes would mislead the twin. */
static int read_tables(View *view, PyObject *output, PyObject *admitted, PyObject *grown, PyObject *tables) {
    OWNED running = ATTRIBUTE(output, scheduled_cached_reqs);
    OWNED ids = ATTRIBUTE(running, req_ids);
    OWNED gains = ATTRIBUTE(running, new_block_ids);
    Py_ssize_t room = max_change_ids;
    if (gains == NULL || !PyList_Check(gains)) return unexpected(gains);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(gains); at++) {
        if (PyList_GET_ITEM(gains, at) == Py_None) continue;
        OWNED table = Py_NewRef(PyList_GET_ITEM(gains, at));
        OWNED id = PySequence_GetItem(ids, at);
        if (allocated(view, grown, id, table, &room) < 0) return -1;
    }
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(admitted); at++) {
        OWNED new = Py_NewRef(PyList_GET_ITEM(admitted, at));
        OWNED id = ATTRIBUTE(new, req_id);
        OWNED table = ATTRIBUTE(new, block_ids);
        if (allocated(view, tables, id, table, &room) < 0) return -1;
    }
    return 0;
}

/* `prefixes._hit_limit`. */
static PyObject *hit_limit(PyObject *request) {
    OWNED skips = attribute_or_none(request, names.skip_reading_prefix_cache);
    return skips == Py_True ? PyLong_FromLong(0) : attribute_or_none(request, names.prefix_cache_hit_limit);
}

/* `prefixes.sample`, for an array of tokens that the engine hashes with nothing else. Python does the others. */
static PyObject *sample(View *view, PyObject *request) {
    OWNED tokens = attribute_or_none(request, names.prompt_token_ids);
    OWNED salt = attribute_or_none(request, names.cache_salt);
    OWNED adapter = attribute_or_none(request, names.lora_request);
    OWNED embeddings = attribute_or_none(request, names.prompt_embeds);
    OWNED media = attribute_or_none(request, names.mm_features);
    int has_media = media != Py_None && !(PyList_Check(media) && !PyList_GET_SIZE(media));
    if (PyObject_CheckBuffer(tokens) && salt == Py_None && adapter == Py_None && embeddings == Py_None && !has_media) {
        PyObject *samples = samples_of(tokens, 0, digest.key, digest.tables);
        if (samples != NULL) return samples;
        PyErr_Clear();
    }
    return CALL_METHOD(names.sample, OBJECT(watch), request);
}

/* `prefixes.record`. Hashes that are not as expected give no digests, and their tokens miss for another reason. */
static int record_hashes(View *view, PyObject *request, PyObject *id, int is_output) {
    Py_ssize_t size, stride;
    if (!read_hashing(view, &size, &stride)) return PyErr_Clear(), 0;
    Py_ssize_t in_prompt = integer(ATTRIBUTE(request, num_prompt_tokens)) / size;
    OWNED hashes = ATTRIBUTE(request, block_hashes);
    if (hashes == NULL || !PyList_Check(hashes) || in_prompt < 0) return PyErr_Clear(), 0;
    Py_ssize_t first = is_output ? in_prompt : 0, end = PyList_GET_SIZE(hashes) / stride;
    if (!is_output && end > in_prompt) end = in_prompt;
    if (end <= first && first) return 0;
    OWNED digests = PyList_New(0);
    char keyed[MAX_KEYED_BYTES];
    Py_ssize_t key_length = PyBytes_GET_SIZE(digest.key);
    memcpy(keyed, PyBytes_AS_STRING(digest.key), key_length);
    for (Py_ssize_t at = first; digests != NULL && at < end && (at + 1) * stride <= PyList_GET_SIZE(hashes); at++) {
        PyObject *hash = PyList_GET_ITEM(hashes, (at + 1) * stride - 1);
        if (!PyBytes_Check(hash) || key_length + PyBytes_GET_SIZE(hash) > (Py_ssize_t)sizeof keyed) return 0;
        memcpy(keyed + key_length, PyBytes_AS_STRING(hash), PyBytes_GET_SIZE(hash));
        OWNED made = PyLong_FromLongLong(siphash(keyed, key_length + PyBytes_GET_SIZE(hash)) & digest.mask);
        if (made == NULL || PyList_Append(digests, made) < 0) return -1;
    }
    if (digests == NULL) return -1;
    OWNED position = PyLong_FromSsize_t(first);
    if (is_output || position == NULL) return RECORD(hashed, id, position, digests);
    OWNED limit = hit_limit(request);
    OWNED matched = attribute_or_none(request, names.shared_prefix_boundary);
    OWNED samples = sample(view, request);
    return RECORD(hashed, id, position, digests, limit, matched, samples);
}

/* `Watch.admit`, for those that have `tables`. It sets `stands` if a prefill that is half done sits the step out. */
static long long admit(View *view, PyObject *scheduler, PyObject *tokens, PyObject *tables, PyObject *prefills,
                       int *stands) {
    PyObject *id;
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &id, NULL);)
        if (PySet_Add(GET(watch, prefilling), id) < 0 || PySet_Add(GET(cache, holders), id) < 0) return -1;
    if (!PySet_GET_SIZE(GET(watch, prefilling))) return 0;
    OWNED prefilling = PySequence_List(GET(watch, prefilling));
    OWNED requests = ATTRIBUTE(scheduler, requests);
    long long prefill = 0;
    for (Py_ssize_t at = 0; requests != NULL && at < PyList_GET_SIZE(prefilling); at++) {
        if (PyDict_Contains(tokens, id = PyList_GET_ITEM(prefilling, at)) != 1) {
            *stands = 1;
            continue;
        }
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
        if (PyErr_Occurred() || record_hashes(view, request, id, 0) < 0) return -1;
        OWNED fetched = has_connector(view) && computed > count ? CALL_METHOD(names.loaded_tokens, OBJECT(watch), request, cached) : NULL;
        if ((fetched == NULL ? RECORD(admitted, id, step, cached, prompt) : RECORD(admitted, id, step, cached, prompt, fetched)) < 0)
            return -1;
    }
    return PyErr_Occurred() ? -1 : prefill;
}

static int step_scheduled(View *view, PyObject *tokens, long long prefill_tokens, long long total, PyObject *began,
                          PyObject *prefills) {
    OWNED joined = PyList_New(0);
    OWNED left = PyList_New(0);
    PyObject *batch = GET(watch, batch), *id;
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
    if (ADD(watch, scheduled_steps, 1) < 0) return -1;
    return RECORD(scheduled, GET(watch, scheduled_steps), size, joined, left, prefill, decode, began, prefills);
}

static int note_encoded(View *view, PyObject *scheduler, PyObject *output) {
    Py_ssize_t count = length(ATTRIBUTE(output, scheduled_encoder_inputs));
    if (count <= 0) return (int)count;
    OWNED noted = CALL_METHOD(names.note_encoded, OBJECT(watch), scheduler, output);
    return noted == NULL ? -1 : 0;
}

static int note_held(View *view, PyObject *scheduler, PyObject *output, int stands) {
    if (!stands && !PyObject_Size(GET(watch, passed_over)) && !PyErr_Occurred() && !PyObject_Size(GET(watch, held))) return 0;
    OWNED noted = PyErr_Occurred() ? NULL : CALL_METHOD(names.note_held, OBJECT(watch), scheduler, output);
    return noted == NULL ? -1 : 0;
}

static PyObject *scheduled(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    PyObject *scheduler = args[1], *output = args[4] == Py_None ? args[3] : NULL;
    OWNED watch = find_by_id(watches, scheduler);
    OWNED tokens = ATTRIBUTE(output, num_scheduled_tokens);
    OWNED admitted = ATTRIBUTE(output, scheduled_new_reqs);
    long long total = integer(ATTRIBUTE(output, total_num_scheduled_tokens));
    OWNED grown = PyDict_New();
    OWNED tables = PyDict_New();
    OWNED prefills = PyDict_New();
    if (PyErr_Occurred() || total <= 0 || !PyDict_Check(tokens) || !PyList_Check(admitted)
        || !LOAD(watch, watch) || !is_ordinary(view, scheduler, PyList_GET_SIZE(admitted)) || PyList_GET_SIZE(GET(watch, ended))
        || read_tables(view, output, admitted, grown, tables) < 0 || joins_after_load(view, output, tables))
        return hand_over(twins.scheduled, args, count);
    int stands = 0;
    long long prefill = admit(view, scheduler, tokens, tables, prefills, &stands);
    if (PyErr_Occurred() || step_scheduled(view, tokens, prefill, total, args[0], prefills) < 0
        || (PyDict_GET_SIZE(prefills) && note_encoded(view, scheduler, output) < 0)
        || blocks_changed(view, output, grown, tables) < 0 || (PyDict_GET_SIZE(tables) && count_queues(view, scheduler) < 0)
        || note_held(view, scheduler, output, stands) < 0) {
        Py_XSETREF(SLOT(watch, slots[SLOT_watch_needs_review].offset), Py_NewRef(Py_True));
        return NULL;
    }
    return flush(view);
}

/* Adds up the tokens, and who got them. Given `without`, it also takes those requests out of that. */
static int count_outputs(PyObject *by_client, Py_ssize_t *tokens, Py_ssize_t *served, PyObject *without) {
    PyObject *of_client;
    if (!PyDict_Check(by_client)) return unexpected(by_client);
    *tokens = *served = 0;
    for (Py_ssize_t position = 0; PyDict_Next(by_client, &position, NULL, &of_client);) {
        OWNED kept = Py_NewRef(of_client);
        OWNED outputs = ATTRIBUTE(kept, outputs);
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

static int step_completed(View *view, PyObject *step, PyObject *by_client, PyObject *arrived) {
    OWNED batch = ATTRIBUTE(step, num_scheduled_tokens);
    Py_ssize_t size = length(Py_XNewRef(batch)), tokens, served;
    if (size <= 0) return (int)size;
    if (count_outputs(by_client, &tokens, &served, NULL) < 0) return -1;
    OWNED without = served == size ? NULL : PySet_New(batch);
    if (served != size && (without == NULL || count_outputs(by_client, &tokens, &served, without) < 0)) return -1;
    OWNED ids = without == NULL ? Py_NewRef(empty) : PySequence_Tuple(without);
    OWNED total = PyLong_FromSsize_t(tokens);
    if (ADD(watch, completed_steps, 1) < 0) return -1;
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

/* NULL, with no exception, for a request that has had no drafts. */
static PyObject *take_draft_counts(View *view, PyObject *id) {
    if (PyErr_Occurred() || !PyDict_GET_SIZE(GET(watch, draft_counts))) return NULL;
    OWNED counts = Py_XNewRef(PyDict_GetItemWithError(GET(watch, draft_counts), id));
    return counts == NULL || PyDict_DelItem(GET(watch, draft_counts), id) < 0 ? NULL : Py_NewRef(counts);
}

static int record_ends(View *view) {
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
        OWNED drafts = take_draft_counts(view, id);
        OWNED end = drafts == NULL ? EVENT(finished, id, reason, outputs, computed)
            : EVENT(finished, id, reason, outputs, computed, drafts);
        if (end == NULL || record_hashes(view, request, id, 1) < 0) return -1;
        if (PyList_Append(ends, end) < 0 || PyDict_SetItem(tables, id, empty) < 0) return -1;
    }
    if (PyErr_Occurred() || blocks_changed(view, Py_None, grown, tables) < 0) return -1;
    PyObject *id;
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &id, NULL);)
        if (PySet_Discard(GET(cache, holders), id) < 0 || PySet_Discard(GET(watch, batch), id) < 0
            || PySet_Discard(GET(watch, prefilling), id) < 0)
            return -1;
    if (ADD(watch, live, -PyList_GET_SIZE(ends)) < 0 || clear(GET(watch, ended)) < 0) return -1;
    return PyList_SetSlice(GET(watch, unwritten), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, ends);
}

static PyObject *updated(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    PyObject *scheduler = args[1];
    OWNED watch = find_by_id(watches, scheduler);
    if (!LOAD(watch, watch) || args[4] != Py_None || step_completed(view, args[2], args[3], args[0]) < 0)
        return hand_over(twins.updated, args, count);
    Py_ssize_t ended = PyList_GET_SIZE(GET(watch, ended));
    if (is_ordinary(view, scheduler, -ended)) {
        int has_changed = ended || PyList_GET_SIZE(GET(pool, suspects)) || PyList_GET_SIZE(GET(cache, freed));
        if (!has_changed && GET(cache, host) == Py_None) return flush(view);
        /* With none left running, only the engine can say whether it rests. */
        if (length(ATTRIBUTE(scheduler, requests)) == NUMBER(watch, live) - ended && record_ends(view) == 0
            && (!has_changed || count_queues(view, scheduler) > 0))
            return flush(view);
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return CALL_METHOD(names.review, watch, scheduler);
}

/* Whether it has none of the sampling options that can lengthen a step. On an error it is false, with an exception. */
static int samples_plainly(View *view, PyObject *sampling) {
    PyObject *options = GET(watch, plain_options), *key, *value;
    if (sampling == NULL || !PyDict_Check(options)) return 0;
    for (Py_ssize_t position = 0; PyDict_Next(options, &position, &key, &value);) {
        OWNED name = Py_NewRef(key);
        OWNED plain = Py_NewRef(value);
        OWNED given = PyObject_GetAttr(sampling, name);
        if (given == NULL || PyObject_RichCompareBool(given, plain, Py_EQ) != 1) return 0;
    }
    return 1;
}

static PyObject *added(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    PyObject *scheduler = args[1], *request = args[2];
    OWNED watch = find_by_id(watches, scheduler);
    if (!LOAD(watch, watch) || GET(watch, needs_review) != Py_False || length(ATTRIBUTE(scheduler, running)) <= 0
        || length(ATTRIBUTE(scheduler, requests)) != NUMBER(watch, live) + 1)
        return hand_over(twins.added, args, count);
    OWNED id = ATTRIBUTE(request, request_id);
    OWNED prompt = ATTRIBUTE(request, num_prompt_tokens);
    OWNED most = ATTRIBUTE(request, max_tokens);
    OWNED pooling = ATTRIBUTE(request, pooling_params);
    OWNED is_session = ATTRIBUTE(request, resumable);
    OWNED priority = ATTRIBUTE(request, priority);
    OWNED sampling = ATTRIBUTE(request, sampling_params);
    OWNED ignores_eos = ATTRIBUTE(sampling, ignore_eos);
    OWNED fewest = ATTRIBUTE(sampling, min_tokens);
    OWNED transfer = ATTRIBUTE(request, kv_transfer_params);
    int is_ranked = PyErr_Occurred() || PyObject_IsTrue(priority) != 0;
    if (pooling != Py_None || transfer != Py_None || is_session != Py_False || is_ranked || !PyBool_Check(ignores_eos)
        || !PyLong_CheckExact(fewest) || !samples_plainly(view, sampling))
        return hand_over(twins.added, args, count);
    if (RECORD(queued, id, names.text_completion, prompt, most, Py_False, Py_None, ignores_eos, fewest) < 0
        || ADD(watch, live, 1) < 0)
        return NULL;
    return count_queues(view, scheduler) < 0 ? NULL : flush(view);
}

static PyObject *freeing(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    VIEW;
    OWNED watch = find_by_id(watches, args[0]);
    OWNED id = ATTRIBUTE(args[1], request_id);
    if (id == NULL || !LOAD(watch, watch) || !is_guard_active(update_guard) || !is_guard_active(abort_guard))
        return hand_over(twins.freeing, args, count);
    return PyList_Append(GET(watch, ended), args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *suspect(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    PyObject *blocks = args[1];
    if (!PyList_CheckExact(blocks) && !PyTuple_CheckExact(blocks)) return hand_over(twins.suspect, args, count);
    if (Py_SIZE(blocks) == 0) Py_RETURN_NONE;
    VIEW;
    OWNED pool = find_by_id(pool_counts, args[0]);
    PyObject *first = PySequence_Fast_GET_ITEM(blocks, 0);
    if (!LOAD(pool, pool) || PyList_Check(first) || PyTuple_Check(first)) return hand_over(twins.suspect, args, count);
    return PyList_SetSlice(GET(pool, suspects), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, blocks) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *bind_scheduler(PyObject *module, PyObject *args) {
    PyObject *given[OWNER_COUNT];
    if (!begin_binding(&bound, args) || !PyArg_ParseTuple(
            args, "(OOO)(O!O!OOOSSL)n(OOOOOOOOO)(OOOOO)", &given[0], &given[1], &given[2], &PyDict_Type, &watches, &PyDict_Type,
            &pool_counts, &update_guard, &abort_guard, &record_in_python, &digest.key, &digest.tables, &digest.mask, &max_change_ids,
            &tags.queued, &tags.admitted, &tags.scheduled,
            &tags.completed, &tags.finished, &tags.blocks, &tags.pool, &tags.queues, &tags.hashed, &twins.added, &twins.scheduled,
            &twins.updated, &twins.freeing, &twins.suspect)
        || !is_guard(update_guard) || !is_guard(abort_guard))
        return NULL;
    if (PyBytes_GET_SIZE(digest.key) > MAX_KEY_BYTES)
        return PyErr_Format(PyExc_ValueError, "a key has at most %d bytes", MAX_KEY_BYTES);
    return (empty = PyTuple_New(0)) == NULL ? NULL : finish_binding(args, given);
}

PyMethodDef scheduler_functions[] = {
    READER(added), READER(scheduled), READER(updated), READER(freeing), READER(suspect),
    {"bind_scheduler", bind_scheduler, METH_VARARGS},
    {NULL},
};
