/* The twin of journal/ring.py. No Python runs during an append, so it needs no lock. */
#include "speedups.h"
#include "mapping.h"
#include <sys/mman.h>
#include <unistd.h>

/* journal/layout.py has the format. */
enum { GAPS_WORD = 4, RING_HEAD_WORD = 6, RING_OFFSET = 128 * 1024, FRONT_BYTES = 6, FRAME_BYTES = 26 };
#define MARK "\xfa\xc7"
enum { POPULATE_WRITE = 23 };  /* Linux's, which older headers lack */
enum { MAX_KINDS = 64, MAX_FIELDS = 24, DEEPEST = 8, KEPT_BUFFER_BYTES = 1 << 20 };

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The journal's integers are little-endian."
#endif

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    uint64_t size, head, sequence, snapshot_bytes, head_at_page_in;
    Py_ssize_t longest_text;
} Ring;

typedef struct {
    int16_t tag;  /* negative for a part of an event, which has none */
    uint8_t fields;
    uint16_t offsets[MAX_FIELDS];
} Layout;

static Ring *journal;
static int kind_count;
static PyTypeObject *kinds[MAX_KINDS];
static Layout layouts[MAX_KINDS];
static char *buffer;  /* a record, while it is put together */
static size_t used, capacity;

static int make_room(size_t bytes) {
    if (used + bytes <= capacity) return 1;
    size_t wanted = 2 * (used + bytes) + 4096;
    char *larger = realloc(buffer, wanted);
    if (larger == NULL) return 0;
    buffer = larger, capacity = wanted;
    return 1;
}

inline int put(const char *text, size_t length) {
    if (used + length > capacity && !make_room(length)) return 0;
    char *into = buffer + used;
    for (size_t at = 0; at < length; at++) into[at] = text[at];
    used += length;
    return 1;
}

int put_integer(long long value) {
    char digits[21], *first = digits + sizeof digits;
    unsigned long long rest = value < 0 ? -(unsigned long long)value : (unsigned long long)value;
    do *--first = '0' + rest % 10; while (rest /= 10);
    if (value < 0) *--first = '-';
    return put(first, digits + sizeof digits - first);
}

static int put_text(PyObject *value, Py_ssize_t longest) {
    if (!PyUnicode_CheckExact(value) || !PyUnicode_IS_COMPACT_ASCII(value)) return 0;
    Py_ssize_t length = PyUnicode_GET_LENGTH(value);
    const char *text = PyUnicode_DATA(value);
    if (length > longest || !make_room(length + 2)) return 0;
    char *into = buffer + used;
    int needs_escape = 0;
    for (Py_ssize_t at = 0; at < length; at++) {
        char each = into[at + 1] = text[at];
        needs_escape |= (each < ' ') | (each == '"') | (each == '\\');
    }
    into[0] = into[length + 1] = '"';
    used += length + 2;
    return !needs_escape;
}

static int put_float(double value) {
    char *text = isfinite(value) ? PyOS_double_to_string(value, 'r', 0, Py_DTSF_ADD_DOT_0, NULL) : NULL;
    int fits = text != NULL && put(text, strlen(text));
    PyMem_Free(text);
    return fits;
}

int put_value(PyObject *value, Py_ssize_t longest, int depth) {
    if (value == NULL || depth > DEEPEST) return 0;
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_integer(number);
    }
    if (PyUnicode_CheckExact(value)) return put_text(value, longest);
    if (value == Py_None) return put("null", 4);
    if (PyFloat_CheckExact(value)) return put_float(PyFloat_AS_DOUBLE(value));
    if (PyBool_Check(value)) return value == Py_True ? put("true", 4) : put("false", 5);
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        PyObject **items = PySequence_Fast_ITEMS(value);
        if (!put("[", 1)) return 0;
        for (Py_ssize_t at = 0; at < Py_SIZE(value); at++)
            if ((at && !put(",", 1)) || !put_value(items[at], longest, depth + 1)) return 0;
        return put("]", 1);
    }
    if (PyDict_CheckExact(value)) {
        PyObject *key, *item;
        if (!put("{", 1)) return 0;
        for (Py_ssize_t position = 0, at = 0; PyDict_Next(value, &position, &key, &item); at++)
            if ((at && !put(",", 1)) || !put_text(key, longest) || !put(":", 1) || !put_value(item, longest, depth + 1))
                return 0;
        return put("}", 1);
    }
    for (int kind = 0; kind < kind_count; kind++) {
        if (kinds[kind] != Py_TYPE(value)) continue;
        const Layout *layout = &layouts[kind];
        if (!put("[", 1) || (layout->tag >= 0 && !put_integer(layout->tag))) return 0;
        for (int at = 0; at < layout->fields; at++)
            if (((at || layout->tag >= 0) && !put(",", 1)) || !put_value(SLOT(value, layout->offsets[at]), longest, depth + 1))
                return 0;
        return put("]", 1);
    }
    return 0;
}

static uint32_t adler32(uint32_t seed, const unsigned char *data, size_t length) {
    uint64_t low = seed & 0xFFFF, high = seed >> 16;
    while (length) {
        size_t run = length < 65536 ? length : 65536;
        for (length -= run; run; run--) high += low += *data++;
        low %= 65521, high %= 65521;
    }
    return (uint32_t)(high << 16 | low);
}

int begin_record(void) {
    if (capacity > KEPT_BUFFER_BYTES) free(buffer), buffer = NULL, capacity = 0;
    used = 0;
    if (!make_room(FRAME_BYTES)) return 0;
    used = FRAME_BYTES;
    return 1;
}

const char *record_payload(size_t *length) {
    *length = used - FRAME_BYTES;
    return buffer + FRAME_BYTES;
}

void copy_to_ring(char *ring, uint64_t size, uint64_t position, const char *data, uint64_t length) {
    uint64_t start = position % size, room = size - start;
    memcpy(ring + start, data, length < room ? length : room);
    if (length > room) memcpy(ring, data + room, length - room);
}

static int end_record(Ring *ring, uint64_t count) {
    if (2 * used > ring->size) return 0;
    uint32_t length = (uint32_t)(used - FRAME_BYTES);
    uint64_t stamp[2] = {ring->sequence + 1, (uint64_t)monotonic_ns()};
    memcpy(buffer, MARK, 2);
    memcpy(buffer + FRONT_BYTES, &length, 4);
    memcpy(buffer + FRONT_BYTES + 4, stamp, 16);
    uint32_t checksum = adler32((uint32_t)ring->head, (unsigned char *)buffer + FRONT_BYTES, used - FRONT_BYTES);
    memcpy(buffer + 2, &checksum, 4);

    copy_to_ring((char *)ring->memory.buf + RING_OFFSET, ring->size, ring->head, buffer, used);
    ring->head += used, ring->sequence += count;
    __atomic_store_n((uint64_t *)ring->memory.buf + RING_HEAD_WORD, ring->head, __ATOMIC_RELEASE);
    return 1;
}

static int append(Ring *ring, PyObject *events) {
    if (!PyList_CheckExact(events) && !PyTuple_CheckExact(events)) return 0;
    return begin_record() && put_value(events, ring->longest_text, 0) && end_record(ring, Py_SIZE(events));
}

static uint64_t epoch(Ring *ring) {
    return ((volatile uint64_t *)ring->memory.buf)[GAPS_WORD] + ring->head / ring->snapshot_bytes;
}

int end_record_in_journal(uint64_t events) { return journal != NULL && end_record(journal, events); }

int append_to_journal(PyObject *events) { return journal != NULL && append(journal, events); }

uint64_t journal_epoch(void) { return journal == NULL ? 0 : epoch(journal); }

static PyObject *Ring_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Ring *ring = (Ring *)type->tp_alloc(type, 0);
    Py_ssize_t size, snapshot_bytes;
    if (ring == NULL) return NULL;
    if (PyArg_ParseTuple(args, "w*nnn", &ring->memory, &size, &snapshot_bytes, &ring->longest_text)) {
        ring->size = size, ring->snapshot_bytes = snapshot_bytes;
        if (size > 0 && size <= ring->memory.len - RING_OFFSET && snapshot_bytes > 0) return (PyObject *)ring;
        PyErr_SetString(PyExc_ValueError, "there is no room for a ring");
    }
    Py_DECREF(ring);
    return NULL;
}

static void Ring_dealloc(Ring *ring) {
    if (ring->memory.obj != NULL) PyBuffer_Release(&ring->memory);
    Py_TYPE(ring)->tp_free(ring);
}

static PyObject *Ring_append(Ring *ring, PyObject *events) { return PyBool_FromLong(append(ring, events)); }

static PyObject *Ring_epoch(Ring *ring, PyObject *_) { return PyLong_FromUnsignedLongLong(epoch(ring)); }

static PyObject *Ring_write(Ring *ring, PyObject *args) {
    const char *payload;
    Py_ssize_t length, count;
    if (!PyArg_ParseTuple(args, "y#n", &payload, &length, &count)) return NULL;
    return PyBool_FromLong(begin_record() && put(payload, length) && end_record(ring, count));
}

static PyObject *Ring_tend(Ring *ring, PyObject *_) {
    keep_guard_in_front();
#ifdef __linux__
    uint64_t page = (uint64_t)getpagesize(), start = ring->head % ring->size / page * page;
    uint64_t bytes = 2 * (ring->head - ring->head_at_page_in) + page, room = ring->size - start;
    OWNED kept_mapped = Py_NewRef(ring->memory.obj);
    char *first = (char *)ring->memory.buf + RING_OFFSET + start;
    ring->head_at_page_in = ring->head;
    if (bytes > page) {
        Py_BEGIN_ALLOW_THREADS  /* a kernel before 5.14 refuses, and no harm is done */
        madvise(first, bytes < room ? bytes : room, POPULATE_WRITE);
        Py_END_ALLOW_THREADS
    }
#endif
    Py_RETURN_NONE;
}

static PyObject *Ring_move_to(Ring *ring, PyObject *storage) {
    Py_buffer memory, before = ring->memory;
    if (PyObject_GetBuffer(storage, &memory, PyBUF_WRITABLE) < 0) return NULL;
    if (memory.len != before.len) {
        PyBuffer_Release(&memory);
        return PyErr_Format(PyExc_ValueError, "a ring keeps its size");
    }
    uint64_t head = ring->head;
    ring->memory = memory;
    memcpy((uint64_t *)memory.buf + RING_HEAD_WORD, &head, sizeof head);
    PyBuffer_Release(&before);
    return PyLong_FromUnsignedLongLong(head);
}

static PyObject *Ring_skip(Ring *ring, PyObject *_) {
    ring->sequence++;
    Py_RETURN_NONE;
}

static PyMethodDef ring_methods[] = {
    {"append", (PyCFunction)Ring_append, METH_O},
    {"epoch", (PyCFunction)Ring_epoch, METH_NOARGS},
    {"move_to", (PyCFunction)Ring_move_to, METH_O},
    {"skip", (PyCFunction)Ring_skip, METH_NOARGS},
    {"tend", (PyCFunction)Ring_tend, METH_NOARGS},
    {"write", (PyCFunction)Ring_write, METH_VARARGS},
    {NULL},
};

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_llm_inference.native._speedups.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Ring_new,
    .tp_dealloc = (destructor)Ring_dealloc,
    .tp_methods = ring_methods,
};

/* The twin of `unframe` in journal/layout.py. */
static PyObject *unframe(PyObject *module, PyObject *args) {
    const unsigned char *data;
    Py_ssize_t size, at, most, count = 0;
    unsigned long long position, pid;
    if (!PyArg_ParseTuple(args, "y#KnnK", &data, &size, &position, &at, &most, &pid)) return NULL;
    int fits = begin_record() && put("[", 1);
    while (fits && 0 <= at && at <= size - FRAME_BYTES && count < most) {
        uint32_t checksum, bytes;
        uint64_t stamp[2];
        memcpy(&checksum, data + at + 2, 4);
        memcpy(&bytes, data + at + FRONT_BYTES, 4);
        memcpy(stamp, data + at + FRONT_BYTES + 4, 16);
        if (memcmp(data + at, MARK, 2) || bytes > size - at - FRAME_BYTES
            || adler32((uint32_t)(position + at), data + at + FRONT_BYTES, FRAME_BYTES - FRONT_BYTES + bytes) != checksum) {
            at++;
            continue;
        }
        fits = (!count++ || put(",", 1)) && put("[", 1) && put_integer(stamp[1]) && put(",", 1) && put_integer(stamp[0])
            && put(",", 1) && put((const char *)data + at + FRAME_BYTES, bytes) && put(",", 1) && put_integer(pid)
            && put("]", 1);
        at += FRAME_BYTES + bytes;
    }
    if (!fits || !put("]", 1)) return PyErr_NoMemory();
    PyObject *json = PyBytes_FromStringAndSize(buffer + FRAME_BYTES, used - FRAME_BYTES);
    return Py_BuildValue("Nn", json, count < most ? size : at);
}

/* An event that is not described is encoded by Python. */
static PyObject *describe_event(PyObject *module, PyObject *args) {
    PyObject *kind, *fields;
    short tag;
    if (!PyArg_ParseTuple(args, "O!hO!", &PyType_Type, &kind, &tag, &PyTuple_Type, &fields)) return NULL;
    if (kind_count == MAX_KINDS || PyTuple_GET_SIZE(fields) > MAX_FIELDS) Py_RETURN_NONE;
    Layout layout = {tag, (uint8_t)PyTuple_GET_SIZE(fields)};
    for (int at = 0; at < layout.fields; at++) {
        const char *name = PyUnicode_AsUTF8(PyTuple_GET_ITEM(fields, at));
        Py_ssize_t offset = name == NULL ? -1 : slot_offset(kind, name);
        if (offset < 0) return NULL;
        layout.offsets[at] = (uint16_t)offset;
    }
    layouts[kind_count] = layout;
    kinds[kind_count++] = (PyTypeObject *)Py_NewRef(kind);
    Py_RETURN_NONE;
}

static PyObject *write_to(PyObject *module, PyObject *ring) {
    Ring *before = journal;
    journal = Py_IS_TYPE(ring, &RingType) ? (Ring *)Py_NewRef(ring) : NULL;
    Py_XDECREF(before);
    Py_RETURN_NONE;
}

PyMethodDef ring_functions[] = {
    {"describe_event", describe_event, METH_VARARGS},
    {"guarded_mapping", guarded_mapping, METH_VARARGS},
    {"unframe", unframe, METH_VARARGS},
    {"write_to", write_to, METH_O},
    {NULL},
};
