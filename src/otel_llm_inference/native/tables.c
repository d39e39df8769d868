/* The twin of `changed_tables` in capture/scheduler/table_listing.py. */
#include "speedups.h"

/* A copy is a table, the slice that is its end, and the blocks that were there. No Python runs in here. */
static int is_as_copied(PyObject *table, PyObject *copy) {
    if (!has_type(table, &PyList_Type) || !has_type(copy, &PyTuple_Type)) return -1;
    if (PyTuple_GET_SIZE(copy) != 3) return unexpected(copy);
    PyObject *span = PyTuple_GET_ITEM(copy, 1), *end = PyTuple_GET_ITEM(copy, 2);
    if (!has_type(span, &PySlice_Type) || !has_type(end, &PyList_Type)) return -1;
    Py_ssize_t start = PyLong_AsSsize_t(((PySliceObject *)span)->start);
    if (start < 0) return PyErr_Occurred() ? -1 : unexpected(span);
    if (table != PyTuple_GET_ITEM(copy, 0) || PyList_GET_SIZE(table) - start != PyList_GET_SIZE(end)) return 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(end); at++) {
        PyObject *now = PyList_GET_ITEM(table, start + at), *before = PyList_GET_ITEM(end, at);
        if (now == before) continue;
        if (!PyLong_CheckExact(now) || !PyLong_CheckExact(before) || PyObject_RichCompareBool(now, before, Py_EQ) != 1) return 0;
    }
    return 1;
}

static PyObject *changed_tables(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(Py_None, count, 2) || !has_type(args[0], &PyDict_Type) || !has_type(args[1], &PyDict_Type)) return NULL;
    PyObject *tables = args[0], *copies = args[1], *each, *value;
    OWNED changed = PyList_New(0);
    if (changed == NULL) return NULL;
    Py_ssize_t gone = PyDict_GET_SIZE(copies);
    for (Py_ssize_t position = 0; PyDict_Next(tables, &position, &each, &value);) {
        OWNED key = Py_NewRef(each);
        OWNED table = Py_NewRef(value);
        PyObject *copy = PyDict_GetItemWithError(copies, key);
        int is_same = copy != NULL ? is_as_copied(table, copy) : PyErr_Occurred() ? -1 : 0;
        gone -= copy != NULL;
        if (is_same < 0 || (!is_same && PyList_Append(changed, key) < 0)) return NULL;
    }
    for (Py_ssize_t position = 0, found = 0; found < gone && PyDict_Next(copies, &position, &each, NULL);) {
        OWNED key = Py_NewRef(each);
        int remains = PyDict_Contains(tables, key);
        if (remains < 0 || (!remains && PyList_Insert(changed, found++, key) < 0)) return NULL;
    }
    return Py_NewRef(changed);
}

PyMethodDef table_functions[] = {READER(changed_tables), {NULL}};
