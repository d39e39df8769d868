/* A journal's file, mapped so that the process survives its loss.

   A store to a mapped file raises SIGBUS if the file has been emptied, or if a copy-on-write file system is full. The
   handler here puts ordinary memory in the file's place, and the store is tried again. Any other SIGBUS goes to the
   handler that the program had. */
#include "speedups.h"
#include "mapping.h"
#include <signal.h>
#include <structmember.h>
#include <sys/mman.h>

typedef struct Mapping {
    PyObject_HEAD
    char *start;
    Py_ssize_t size;
    char has_failed;
    struct Mapping *next;
} Mapping;

static Mapping *mappings;

/* A handler that is installed after ours may keep ours and call it. So each time we step in front of one, we use another
   entry point, which passes on to the handler that it replaced. The chain then has no loop. */
enum { LEVELS = 6 };
static struct sigaction replaced[LEVELS];
static int next_level;

static void on_bus_error(int level, siginfo_t *info, void *context) {
    char *address = info->si_code > 0 ? info->si_addr : NULL;  /* a signal that was sent has no address */
    for (Mapping *each = mappings; each != NULL; each = each->next) {
        if (address < each->start || address >= each->start + each->size) continue;
        each->has_failed = 1;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(each->start, each->size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
    }
    struct sigaction theirs = replaced[level];
    if (theirs.sa_handler == SIG_IGN && info->si_code <= 0) return;
    if (theirs.sa_handler == SIG_DFL || theirs.sa_handler == SIG_IGN) {
        signal(SIGBUS, SIG_DFL);
        if (info->si_code <= 0) raise(SIGBUS);  /* a fault comes again by itself, with its own stack for the core dump */
        return;
    }
    if (theirs.sa_flags & SA_RESETHAND) signal(SIGBUS, SIG_DFL);
    if (theirs.sa_flags & SA_SIGINFO)
        theirs.sa_sigaction(SIGBUS, info, context);
    else
        theirs.sa_handler(SIGBUS);
}

#define ENTRY(level) static void entry_##level(int _, siginfo_t *info, void *context) { on_bus_error(level, info, context); }
ENTRY(0) ENTRY(1) ENTRY(2) ENTRY(3) ENTRY(4) ENTRY(5)
static void (*const entries[LEVELS])(int, siginfo_t *, void *) = {entry_0, entry_1, entry_2, entry_3, entry_4, entry_5};

/* Libraries such as faulthandler and UCX install handlers of their own while an engine starts. */
void keep_guard_in_front(void) {
    struct sigaction current;
    if (sigaction(SIGBUS, NULL, &current) < 0) return;
    for (int level = 0; level < LEVELS; level++) {
        if (current.sa_sigaction != entries[level]) continue;
        next_level = level + 1;
        return;
    }
    if (next_level == LEVELS) return;
    struct sigaction ours = {.sa_sigaction = entries[next_level], .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    ours.sa_flags |= current.sa_flags & SA_RESTART;
    sigemptyset(&ours.sa_mask);
    replaced[next_level++] = current;
    sigaction(SIGBUS, &ours, NULL);
}

static int is_inside(Mapping *self, Py_ssize_t offset, Py_ssize_t length) {
    if (offset >= 0 && length >= 0 && length <= self->size - offset) return 1;
    PyErr_SetString(PyExc_IndexError, "that is outside the mapping");
    return 0;
}

static PyObject *Mapping_read(Mapping *self, PyObject *args) {
    Py_ssize_t offset, length;
    if (!PyArg_ParseTuple(args, "nn", &offset, &length) || !is_inside(self, offset, length)) return NULL;
    return PyBytes_FromStringAndSize(self->start + offset, length);
}

static PyObject *Mapping_write(Mapping *self, PyObject *args) {
    const char *data;
    Py_ssize_t offset, length;
    if (!PyArg_ParseTuple(args, "ny#", &offset, &data, &length) || !is_inside(self, offset, length)) return NULL;
    memcpy(self->start + offset, data, length);
    Py_RETURN_NONE;
}

static int Mapping_get_buffer(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->start, self->size, 0, flags);
}

static void Mapping_dealloc(Mapping *self) {
    Mapping **link = &mappings;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    munmap(self->start, self->size);
    PyObject_Free(self);
}

static PyTypeObject MappingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_llm_inference.native._speedups.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)Mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)Mapping_get_buffer},
    .tp_methods = (PyMethodDef[]){
        {"read", (PyCFunction)Mapping_read, METH_VARARGS}, {"write", (PyCFunction)Mapping_write, METH_VARARGS}, {NULL},
    },
    .tp_members = (PyMemberDef[]){{"has_failed", T_BOOL, offsetof(Mapping, has_failed)}, {NULL}},
};

PyObject *guarded_mapping(PyObject *module, PyObject *args) {
    int fd;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in", &fd, &size) || PyType_Ready(&MappingType) < 0) return NULL;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *self = PyObject_New(Mapping, &MappingType);
    if (self == NULL) return munmap(start, size), NULL;
    self->start = start, self->size = size, self->has_failed = 0, self->next = mappings;
    __atomic_store_n(&mappings, self, __ATOMIC_RELEASE);
    keep_guard_in_front();
    return (PyObject *)self;
}
