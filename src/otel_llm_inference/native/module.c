/* The module, and small helpers. */
#include "speedups.h"
#include <structmember.h>
#include <time.h>

Py_ssize_t slot_offset(PyObject *kind, const char *name) {
    OWNED member = has_type(kind, &PyType_Type) ? PyObject_GetAttrString(kind, name) : NULL;
    if (member == NULL) return -1;
    if (Py_IS_TYPE(member, &PyMemberDescr_Type) && ((PyMemberDescrObject *)member)->d_member->type == T_OBJECT_EX
        && PyType_IsSubtype((PyTypeObject *)kind, PyDescr_TYPE(member)))
        return ((PyMemberDescrObject *)member)->d_member->offset;
    PyErr_Format(PyExc_TypeError, "%R has no slot %s", kind, name);
    return -1;
}

int unexpected(PyObject *value) {
    if (value != NULL) PyErr_Format(PyExc_TypeError, "a %s was not expected", Py_TYPE(value)->tp_name);
    return -1;
}

int has_type(PyObject *value, PyTypeObject *type) {
    if (value != NULL && (type == NULL || PyObject_TypeCheck(value, type))) return 1;
    if (value != NULL)
        PyErr_Format(PyExc_TypeError, "a %s was expected, not a %s", type->tp_name, Py_TYPE(value)->tp_name);
    else if (!PyErr_Occurred())
        PyErr_SetString(PyExc_AttributeError, "a slot is not set");
    return 0;
}

int can_read(PyObject *bound, Py_ssize_t given, Py_ssize_t wanted) {
    if (bound != NULL && given == wanted) return 1;
    if (bound == NULL)
        PyErr_SetString(PyExc_RuntimeError, "this reader has not been bound");
    else
        PyErr_Format(PyExc_TypeError, "%zd arguments were expected, not %zd", wanted, given);
    return 0;
}

/* The readers are off until the binding succeeds. They borrow from its arguments, which are therefore kept for good,
   and whose groups must be tuples, so that they cannot change. */
int begin_binding(PyObject **bound, PyObject *args) {
    *bound = NULL;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(args); at++) {
        PyObject *each = PyTuple_GET_ITEM(args, at);
        if (PySequence_Check(each) && !PyDict_Check(each) && !PyTuple_CheckExact(each)) return unexpected(each), 0;
    }
    Py_INCREF(args);
    return 1;
}

/* `held` has a place for each slot, and then one for each owner. An owner is loaded once. */
int load_slots(PyObject *object, PyTypeObject *kind, int owner, const Slot *slots, int count, PyObject **held) {
    if (object == NULL || !has_type(object, kind)) return 0;
    held[count + owner] = Py_NewRef(object);
    for (int at = 0; at < count && slots[at].owner <= owner; at++) {
        if (slots[at].owner != owner) continue;
        PyObject *value = SLOT(object, slots[at].offset);
        if (!has_type(value, slots[at].type)) return 0;
        held[at] = Py_NewRef(value);
    }
    return 1;
}

int store_slot(PyObject **slot, PyObject **held, PyObject *made) {
    OWNED value = made;
    if (value == NULL || PyErr_Occurred()) return -1;
    Py_XSETREF(*held, Py_NewRef(value));
    Py_XSETREF(*slot, Py_NewRef(value));
    return 0;
}

void release_all(PyObject **held, int count) {
    for (int at = 0; at < count; at++) Py_XDECREF(held[at]);
}

PyObject *attribute(PyObject *object, PyObject *name) {
    return object == NULL || PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
}

PyObject *pack(Py_ssize_t count, PyObject **items) {
    PyObject *tuple = PyErr_Occurred() ? NULL : PyTuple_New(count);
    for (Py_ssize_t at = 0; tuple != NULL && at < count; at++) PyTuple_SET_ITEM(tuple, at, Py_NewRef(items[at]));
    return tuple;
}

long long integer(PyObject *made) {
    OWNED value = made;
    return value == NULL ? -1 : PyLong_AsLongLong(value);
}

Py_ssize_t length(PyObject *made) {
    OWNED value = made;
    return value == NULL ? -1 : PyObject_Size(value);
}

int clear(PyObject *list) {
    if (!has_type(list, &PyList_Type)) return -1;
    return PyList_GET_SIZE(list) ? PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, NULL) : 0;
}

PyObject *hand_over(PyObject *twin, PyObject *const *args, Py_ssize_t count) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();  /* the twin meets the same fault, and knows whose it is */
    return PyObject_Vectorcall(twin, args, count, NULL);
}

PyObject *find_by_id(PyObject *by_id, PyObject *holder) {
    OWNED id = PyLong_FromVoidPtr(holder);
    return id == NULL ? NULL : Py_XNewRef(PyDict_GetItemWithError(by_id, id));
}

/* The clock of `time.monotonic_ns`. */
int64_t monotonic_ns(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_speedups", NULL, -1, ring_functions};

PyMODINIT_FUNC PyInit__speedups(void) {
    OWNED module = PyModule_Create(&definition);
    if (module == NULL || PyModule_AddType(module, &RingType) < 0 || PyModule_AddType(module, &MethodType) < 0)
        return NULL;
    PyMethodDef *tables[] = {
        method_functions, scheduler_functions, worker_functions, dump_functions, server_functions, gc_functions,
        digest_functions, paging_functions, result_functions, runner_functions, table_functions,
    };
    for (size_t at = 0; at < Py_ARRAY_LENGTH(tables); at++)
        if (PyModule_AddFunctions(module, tables[at]) < 0) return NULL;
    return Py_NewRef(module);
}
