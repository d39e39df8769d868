/* The twin of `chained` in capture/scheduler/digests.py. */
#include "speedups.h"

static PyObject *chained(PyObject *module, PyObject *args) {
    Py_buffer data;
    const char *key;
    Py_ssize_t step, first, key_length;
    long long mask;
    if (!PyArg_ParseTuple(args, "y*nny#L", &data, &step, &first, &key, &key_length, &mask)) return NULL;
    int64_t link = 0;
    Py_ssize_t front = key_length + sizeof link;
    int is_valid = step > 0 && first >= 0;
    char *keyed = is_valid ? PyMem_Malloc(front + Py_MIN(step, data.len)) : NULL;
    PyObject *digests = !is_valid ? PyErr_Format(PyExc_ValueError, "blocks of %zd bytes, from block %zd", step, first)
        : keyed == NULL ? PyErr_NoMemory() : PyList_New(0);
    if (keyed != NULL) memcpy(keyed, key, key_length);
    for (Py_ssize_t at = 0; digests != NULL && at < data.len / step; at++) {
        memcpy(keyed + key_length, &link, sizeof link);
        memcpy(keyed + front, (char *)data.buf + at * step, step);
        link = PyHash_GetFuncDef()->hash(keyed, front + step);
        if (at < first) continue;
        OWNED digest = PyLong_FromLongLong(link & mask);
        if (digest == NULL || PyList_Append(digests, digest) < 0) Py_CLEAR(digests);
    }
    PyMem_Free(keyed);
    PyBuffer_Release(&data);
    return digests;
}

PyMethodDef digest_functions[] = {{"chained", chained, METH_VARARGS}, {NULL}};
