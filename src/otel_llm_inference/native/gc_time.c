/* The twin of `collecting` in launch/gc_time.py. Young collections come several times in a step. */
#include "speedups.h"

static PyObject *add;
static long long began, long_ns;

static PyObject *collecting(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(add, count, 2)) return NULL;
    long long now = monotonic_ns();
    if (PyUnicode_Check(args[0]) && !PyUnicode_CompareWithASCIIString(args[0], "start")) began = now;
    return now - began < long_ns ? Py_NewRef(Py_None) : PyObject_CallFunction(add, "OL", args[1], now - began);
}

static PyObject *bind_collecting(PyObject *module, PyObject *args) {
    PyObject *function;
    if (!PyArg_ParseTuple(args, "OL", &function, &long_ns)) return NULL;
    Py_XSETREF(add, Py_NewRef(function));
    Py_RETURN_NONE;
}

PyMethodDef gc_functions[] = {READER(collecting), {"bind_collecting", bind_collecting, METH_VARARGS}, {NULL}};
