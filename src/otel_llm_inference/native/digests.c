/* The twins of `chained` in capture/scheduler/digests.py and of `sample_windows` in capture/scheduler/samples.py. */
#include "speedups.h"

enum { SAMPLE_TOKENS = 32, SAMPLE_STEP = 16, SAMPLE_BITS = 32, DENSE_TOKENS = 4096, LONGEST_HOP = 48 };
enum { SHORTEST_SPARSE_HOP = 64, MAX_COUNTING = 3 };

static uint64_t little_endian(uint64_t word) { return PY_BIG_ENDIAN ? __builtin_bswap64(word) : word; }
static uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static inline void sip_round(uint64_t *v) {
    v[0] += v[1], v[1] = rotated(v[1], 13) ^ v[0], v[0] = rotated(v[0], 32);
    v[2] += v[3], v[3] = rotated(v[3], 16) ^ v[2];
    v[0] += v[3], v[3] = rotated(v[3], 21) ^ v[0];
    v[2] += v[1], v[1] = rotated(v[1], 17) ^ v[2], v[2] = rotated(v[2], 32);
}

/* Python's own SipHash is keyed anew in each process, and its function that takes a key is not public in C. */
uint64_t siphash(const char *data, size_t length) {
    uint64_t v[] = {0x736f6d6570736575, 0x646f72616e646f6d, 0x6c7967656e657261, 0x7465646279746573}, word;
    for (size_t at = 0; at + 8 <= length; at += 8) {
        memcpy(&word, data + at, 8);
        v[3] ^= word = little_endian(word), sip_round(v), v[0] ^= word;
    }
    word = 0;
    memcpy(&word, data + length / 8 * 8, length % 8);
    v[3] ^= word = little_endian(word) | (uint64_t)length << 56, sip_round(v), v[0] ^= word;
    v[2] ^= 0xff;
    for (int round = 0; round < 3; round++) sip_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static PyObject *chained(PyObject *module, PyObject *args) {
    Py_buffer data;
    const char *key;
    Py_ssize_t step, first, key_length;
    long long mask;
    if (!PyArg_ParseTuple(args, "y*nny#L", &data, &step, &first, &key, &key_length, &mask)) return NULL;
    uint64_t link = 0;
    Py_ssize_t front = key_length + sizeof link;
    int is_valid = step > 0 && first >= 0;
    char *keyed = is_valid ? PyMem_Malloc(front + Py_MIN(step, data.len)) : NULL;
    PyObject *digests = !is_valid ? PyErr_Format(PyExc_ValueError, "blocks of %zd bytes, from block %zd", step, first)
        : keyed == NULL ? PyErr_NoMemory() : PyList_New(0);
    if (keyed != NULL) memcpy(keyed, key, key_length);
    for (Py_ssize_t at = 0; digests != NULL && at < data.len / step; at++) {
        memcpy(keyed + key_length, &(uint64_t){little_endian(link)}, sizeof link);
        memcpy(keyed + front, (char *)data.buf + at * step, step);
        link = siphash(keyed, front + step);
        if (at < first) continue;
        OWNED digest = PyLong_FromLongLong(link & mask);
        if (digest == NULL || PyList_Append(digests, digest) < 0) Py_CLEAR(digests);
    }
    PyMem_Free(keyed);
    PyBuffer_Release(&data);
    return digests;
}

/* `low` is the lowest byte of a token, and tokens are `width` bytes apart. */
static inline int score(const uint8_t *low, Py_ssize_t width, const uint8_t *tables) {
    return tables[low[0]] ^ tables[256 + low[width]] ^ tables[512 + low[2 * width]];
}

/* Where the next window begins. It is `end` or more if there is none. */
static Py_ssize_t next_window(const uint8_t *low, Py_ssize_t width, const uint8_t *tables, Py_ssize_t start, Py_ssize_t end) {
    Py_ssize_t found = end;
    if (start >= DENSE_TOKENS) {
        for (found = start + SHORTEST_SPARSE_HOP; found < end && score(low + found * width, width, tables);) found++;
        return found;
    }
    int lowest = UINT8_MAX;
    for (Py_ssize_t at = start; at < start + LONGEST_HOP; at++) {
        int own = score(low + at * width, width, tables);
        found = own <= lowest ? at : found, lowest = Py_MIN(own, lowest);
    }
    return found;
}

static int counts_up(const uint8_t *low, Py_ssize_t width) {
    int counting = 0;
    for (int at = 1; at < SAMPLE_TOKENS; at++) counting += low[at * width] == (uint8_t)(low[(at - 1) * width] + 1);
    return counting > MAX_COUNTING;
}

PyObject *samples_of(PyObject *tokens, Py_ssize_t first, PyObject *key, PyObject *tables) {
    Py_buffer data;
    Py_ssize_t key_length = PyBytes_GET_SIZE(key);
    if (first < 0 || key_length > MAX_KEY_BYTES || PyBytes_GET_SIZE(tables) != 3 * 256)
        return PyErr_Format(PyExc_ValueError, "the first token, the key or the tables cannot be used");
    if (PyObject_GetBuffer(tokens, &data, PyBUF_ND) < 0) return NULL;
    Py_ssize_t width = data.itemsize, end = data.len / Py_MAX(width, 1) - SAMPLE_TOKENS + 1, at;
    PyObject *found = width == 4 || width == 8 ? PyList_New(0) : PyErr_Format(PyExc_ValueError, "tokens of %zd bytes", width);
    char keyed[MAX_KEY_BYTES + 8 * SAMPLE_TOKENS];
    memcpy(keyed, PyBytes_AS_STRING(key), key_length);
    for (Py_ssize_t start = first; found != NULL && start <= end - LONGEST_HOP; start = at + 1) {
        const uint8_t *low = (uint8_t *)data.buf + (PY_BIG_ENDIAN ? width - 1 : 0);
        if ((at = next_window(low, width, (uint8_t *)PyBytes_AS_STRING(tables), start, end)) >= end) break;
        if (counts_up(low + at * width, width)) continue;
        memcpy(keyed + key_length, (char *)data.buf + at * width, SAMPLE_TOKENS * width);
        uint32_t digest = (uint32_t)siphash(keyed, key_length + SAMPLE_TOKENS * width);
        OWNED sample = PyLong_FromLongLong((long long)(at / SAMPLE_STEP) << SAMPLE_BITS | digest);
        if (sample == NULL || PyList_Append(found, sample) < 0) Py_CLEAR(found);
    }
    PyBuffer_Release(&data);
    return found;
}

static PyObject *sample_windows(PyObject *module, PyObject *args) {
    PyObject *tokens, *key, *tables;
    Py_ssize_t first;
    return PyArg_ParseTuple(args, "OnSS", &tokens, &first, &key, &tables) ? samples_of(tokens, first, key, tables) : NULL;
}

PyMethodDef digest_functions[] = {{"chained", chained, METH_VARARGS}, {"sample_windows", sample_windows, METH_VARARGS}, {NULL}};
