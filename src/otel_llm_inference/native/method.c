/* The twin of `HotMethod`'s function in patching/hot.py. It looks like the function that it is given first. */
#include "speedups.h"

typedef PyObject *(*Reader)(PyObject *module, PyObject *const *args, Py_ssize_t count);

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    int takes_pair;
    Reader fast_before, fast_after;  /* if they are the extension's */
    PyObject *guard, *only, *before, *after, *original, *twin, *weak_references;
} Method;

static Py_ssize_t state_offset, stopped_offset, failures_offset;
static PyTypeObject *guard_kind;
static PyObject *own_module, *active, *zero;

int is_guard(PyObject *value) {
    if (guard_kind == NULL) PyErr_SetString(PyExc_RuntimeError, "the class of guards has not been bound");
    return guard_kind != NULL && has_type(value, guard_kind);
}

int is_guard_active(PyObject *guard) { return SLOT(guard, state_offset) == active; }

int is_guard_running(PyObject *guard) {
    return SLOT(guard, state_offset) != Py_None && SLOT(guard, stopped_offset) == Py_False;
}

static void note_success(PyObject *guard) {
    if (SLOT(guard, failures_offset) != zero) Py_XSETREF(SLOT(guard, failures_offset), Py_NewRef(zero));
}

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != NULL) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* An interrupt or an exit is not ours to contain. */
static int contain(PyObject *guard) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    OWNED failure = take_exception();
    OWNED noted = PyObject_CallMethod(guard, "failed", "(O)", failure);
    return noted == NULL ? -1 : 0;
}

#define READ(half, ...) (self->fast_##half == NULL ? CALL(self->half, __VA_ARGS__) \
    : self->fast_##half(NULL, (PyObject *[]){__VA_ARGS__}, COUNT(__VA_ARGS__)))

static Reader fast(PyObject *reader) {
    int is_ours = PyCFunction_Check(reader) && PyCFunction_GET_FLAGS(reader) == METH_FASTCALL
        && PyCFunction_GET_SELF(reader) == own_module;
    return is_ours ? (Reader)(void (*)(void))PyCFunction_GET_FUNCTION(reader) : NULL;
}

static int is_listed(PyObject *kinds, PyObject *instance) {
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(kinds); at++)
        if (PyList_GET_ITEM(kinds, at) == (PyObject *)Py_TYPE(instance)) return 1;
    return 0;
}

static PyObject *call(Method *self, PyObject *const *args, size_t flagged_count, PyObject *names) {
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    if (count == 0 || self->guard == Py_None || SLOT(self->guard, stopped_offset) != Py_False
        || (self->only != Py_None && !is_listed(self->only, args[0])))
        return PyObject_Vectorcall(self->original, args, flagged_count, names);
    OWNED guard = Py_NewRef(self->guard);
    Py_ssize_t given = count + (names == NULL ? 0 : PyTuple_GET_SIZE(names));
    OWNED pair = self->takes_pair && given > 2 ? TUPLE(args[1], args[2]) : NULL;
    PyObject *first = pair != NULL ? pair : given > 1 ? args[1] : Py_None;
    OWNED state = PyErr_Occurred() ? NULL : self->before == Py_None ? PyLong_FromLongLong(monotonic_ns())
        : READ(before, args[0], first);
    if (PyErr_Occurred()) Py_CLEAR(state);  /* an exception that is left set would become the engine's */
    if (state == NULL && contain(guard) < 0) return NULL;
    if (state == NULL || state == Py_None || self->after == Py_None) {
        if (state != NULL) note_success(guard);
        return PyObject_Vectorcall(self->original, args, flagged_count, names);
    }
    OWNED result = PyObject_Vectorcall(self->original, args, flagged_count, names);
    OWNED error = result == NULL ? take_exception() : Py_NewRef(Py_None);
    OWNED outcome = READ(after, state, args[0], first, result == NULL ? Py_None : result, error);
    if (outcome != NULL && !PyErr_Occurred())
        note_success(guard);
    else if (contain(guard) < 0)
        return NULL;
    if (result == NULL) PyErr_Restore(Py_NewRef(Py_TYPE(error)), Py_NewRef(error), PyException_GetTraceback(error));
    return Py_XNewRef(result);
}

static PyObject *Method_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *given[6];
    int takes_pair = 0;
    if (!PyArg_ParseTuple(args, "OOOOOO|p", given, given + 1, given + 2, given + 3, given + 4, given + 5, &takes_pair))
        return NULL;
    if (given[5] != Py_None && !PyList_Check(given[5])) return PyErr_Format(PyExc_TypeError, "only must be a list");
    if (!is_guard(given[4])) return NULL;
    Method *self = (Method *)type->tp_alloc(type, 0);
    if (self == NULL) return NULL;
    self->call = (vectorcallfunc)call, self->takes_pair = takes_pair;
    self->twin = Py_NewRef(given[0]), self->original = Py_NewRef(given[1]), self->before = Py_NewRef(given[2]);
    self->after = Py_NewRef(given[3]), self->guard = Py_NewRef(given[4]), self->only = Py_NewRef(given[5]);
    self->fast_before = fast(self->before), self->fast_after = fast(self->after);
    return (PyObject *)self;
}

static int Method_traverse(Method *self, visitproc visit, void *arg) {
    PyObject *parts[] = {self->guard, self->only, self->before, self->after, self->original, self->twin};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(parts); at++) Py_VISIT(parts[at]);
    return 0;
}

static void Method_dealloc(Method *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references != NULL) PyObject_ClearWeakRefs((PyObject *)self);
    PyObject *parts[] = {self->guard, self->only, self->before, self->after, self->original, self->twin};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(parts); at++) Py_XDECREF(parts[at]);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Method_bind(PyObject *self, PyObject *instance, PyObject *owner) {
    return instance == NULL || instance == Py_None ? Py_NewRef(self) : PyMethod_New(self, instance);
}

/* Pickle and copy look it up by name, as they do a function. */
static PyObject *Method_reduce(Method *self, PyObject *_) { return PyObject_GetAttrString(self->twin, "__qualname__"); }

static PyObject *Method_stop_reading(Method *self, PyObject *_) {
    Py_SETREF(self->guard, Py_NewRef(Py_None));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"__reduce_ex__", (PyCFunction)Method_reduce, METH_O},
    {"stop_reading", (PyCFunction)Method_stop_reading, METH_NOARGS},
    {NULL},
};

static PyObject *Method_getattr(Method *self, PyObject *name) {
    if (!has_type(name, &PyUnicode_Type)) return NULL;
    int is_own = !PyUnicode_CompareWithASCIIString(name, "__get__") || !PyUnicode_CompareWithASCIIString(name, "__call__");
    for (PyMethodDef *each = methods; each->ml_name; each++) is_own |= !PyUnicode_CompareWithASCIIString(name, each->ml_name);
    return is_own ? PyObject_GenericGetAttr((PyObject *)self, name) : PyObject_GetAttr(self->twin, name);
}

static int Method_setattr(Method *self, PyObject *name, PyObject *value) {
    return PyObject_SetAttr(self->twin, name, value);
}

static PyObject *Method_repr(Method *self) { return PyObject_Repr(self->twin); }

PyTypeObject MethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "otel_llm_inference.native._speedups.Method",
    .tp_basicsize = sizeof(Method),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Method, call),
    .tp_weaklistoffset = offsetof(Method, weak_references),
    .tp_call = PyVectorcall_Call,
    .tp_new = Method_new,
    .tp_dealloc = (destructor)Method_dealloc,
    .tp_traverse = (traverseproc)Method_traverse,
    .tp_descr_get = Method_bind,
    .tp_getattro = (getattrofunc)Method_getattr,
    .tp_setattro = (setattrofunc)Method_setattr,
    .tp_repr = (reprfunc)Method_repr,
    .tp_methods = methods,
};

/* There is only ever one class, so a guard is checked once, when it is given to us. Its slots are only compared. */
static PyObject *bind_guard(PyObject *module, PyObject *kind) {
    if (kind == (PyObject *)guard_kind) Py_RETURN_NONE;
    if (guard_kind != NULL) return PyErr_Format(PyExc_TypeError, "another class of guards is bound already");
    own_module = module;
    if ((state_offset = slot_offset(kind, "state")) < 0 || (stopped_offset = slot_offset(kind, "stopped")) < 0
        || (failures_offset = slot_offset(kind, "failures_in_a_row")) < 0
        || (active = PyUnicode_InternFromString("active")) == NULL || (zero = PyLong_FromLong(0)) == NULL)
        return NULL;
    guard_kind = (PyTypeObject *)Py_NewRef(kind);
    Py_RETURN_NONE;
}

PyMethodDef method_functions[] = {{"bind_guard", bind_guard, METH_O}, {NULL}};
