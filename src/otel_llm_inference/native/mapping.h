/* What mapping.c offers to ring.c. */
PyObject *guarded_mapping(PyObject *module, PyObject *args);
void keep_guard_in_front(void);
