/* What the extension's files share. All of it runs with the GIL held. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>

#ifdef Py_GIL_DISABLED
#error "The extension relies on the GIL. The Python fallback does not."
#endif

/* A new reference that is released at the end of its scope. */
static inline void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject *

#define COUNT(...) (sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *))
#define CALL(function, ...) PyObject_Vectorcall(function, (PyObject *[]){__VA_ARGS__}, COUNT(__VA_ARGS__), NULL)
#define CALL_METHOD(name, ...) PyObject_VectorcallMethod(name, (PyObject *[]){__VA_ARGS__}, COUNT(__VA_ARGS__), NULL)

/* An attribute in __slots__, as a borrowed reference, or NULL if it is unset. Check the object's class first. */
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))

/* Here and elsewhere, a negative result comes with an exception. */
Py_ssize_t slot_offset(PyObject *kind, const char *name);
int unexpected(PyObject *value);
int clear(PyObject *list);

/* These are false, with an exception, for what is not as it must be. */
int has_type(PyObject *value, PyTypeObject *type);
int can_read(PyObject *bound, Py_ssize_t given, Py_ssize_t wanted);
int begin_binding(PyObject **bound, PyObject *args);
int is_guard(PyObject *value);

/* bound.h is built on these. */
typedef struct { int owner, offset; PyTypeObject *type; } Slot;
int load_slots(PyObject *object, PyTypeObject *kind, int owner, const Slot *slots, int count, PyObject **held);
int store_slot(PyObject **slot, PyObject **held, PyObject *made);
void release_all(PyObject **held, int count);

/* Once there is an exception these give NULL, so that a chain of them needs one check. */
PyObject *attribute(PyObject *object, PyObject *name);
PyObject *pack(Py_ssize_t count, PyObject **items);
#define TUPLE(...) pack(COUNT(__VA_ARGS__), (PyObject *[]){__VA_ARGS__})
PyObject *finish_reason(PyObject *request);

/* These take the value's reference. */
long long integer(PyObject *made);
Py_ssize_t length(PyObject *made);

/* Gives a reader's call to its twin in Python. */
PyObject *hand_over(PyObject *twin, PyObject *const *args, Py_ssize_t count);

/* What a `ById` has for the holder: a new reference, or NULL, perhaps with no exception. */
PyObject *find_by_id(PyObject *by_id, PyObject *holder);

int64_t monotonic_ns(void);

/* Digests of prompts. The key and the tables are bytes, and the tokens are a buffer of 4 or 8 bytes each. */
enum { MAX_KEY_BYTES = 64 };
uint64_t siphash(const char *data, size_t length);
PyObject *samples_of(PyObject *tokens, Py_ssize_t first, PyObject *key, PyObject *tables);

/* A record is put together as JSON. These return 0, with no exception, for what only Python can encode.
   No Python may run between `begin_record` and the record's end, since there is one buffer. */
int begin_record(void);
int put(const char *text, size_t length);
int put_integer(long long value);
int put_value(PyObject *value, Py_ssize_t longest_text, int depth);
const char *record_payload(size_t *length);
void copy_to_ring(char *ring, uint64_t size, uint64_t position, const char *data, uint64_t length);

/* This process's journal. With none, nothing is written. */
int end_record_in_journal(uint64_t events);
int append_to_journal(PyObject *events);
uint64_t journal_epoch(void);

/* The worker whose step this thread is in, or None. */
PyObject *worker_in_step(PyObject *module, PyObject *unused);

int is_guard_active(PyObject *guard);
int is_guard_running(PyObject *guard);

extern PyTypeObject RingType, MethodType;
extern PyMethodDef ring_functions[], method_functions[], scheduler_functions[], worker_functions[], dump_functions[],
    server_functions[], gc_functions[], digest_functions[], paging_functions[], result_functions[], runner_functions[], table_functions[];
#define READER(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL}
