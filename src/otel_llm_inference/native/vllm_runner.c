/* The two calls that we hook inside each step of a GPU's model runner. The twins are in engines/vllm/workers/per_step.py. */
#include "speedups.h"

#define OWNERS(X) X(graphs)
#define SLOTS(X) X(graphs, uses, &PyDict_Type)
#define NAMES(X) X(buckets) X(cg_mode) X(num_reqs) X(num_tokens)
#include "bound.h"

static struct { PyObject *warm_batch, *graph_chosen; } twins;
static PyObject *by_manager;

/* A step is no part of a warm-up. */
static PyObject *warm_batch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    OWNED steps = worker_in_step(NULL, NULL);
    return steps == Py_None ? hand_over(twins.warm_batch, args, count) : Py_NewRef(Py_None);
}

/* The twin is given the first use of each graph, and the steps that fit none. */
static PyObject *graph_chosen(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    VIEW;
    OWNED graphs = find_by_id(by_manager, args[1]);
    if (graphs == NULL) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    OWNED steps = worker_in_step(NULL, NULL);
    if (steps == Py_None || args[4] != Py_None || !LOAD(graphs, graphs)) return hand_over(twins.graph_chosen, args, count);
    OWNED used = ATTRIBUTE(steps, buckets);
    OWNED size = PyErr_Occurred() ? NULL : PySequence_GetItem(args[3], 0);
    OWNED mode = ATTRIBUTE(size, cg_mode);
    OWNED requests = ATTRIBUTE(size, num_reqs);
    OWNED padded = ATTRIBUTE(size, num_tokens);
    OWNED mode_id = PyLong_FromVoidPtr(mode);
    OWNED key = TUPLE(mode_id, requests, padded);
    OWNED known = key == NULL ? NULL : Py_XNewRef(PyDict_GetItemWithError(GET(graphs, uses), key));
    OWNED tokens = known == NULL ? NULL : PySequence_GetItem(args[2], 1);
    OWNED padding = tokens == NULL ? NULL : PyNumber_Subtract(padded, tokens);
    if (padding == NULL || !PyList_Check(used) || PyList_GET_SIZE(used) || !PyTuple_Check(known) || PyTuple_GET_SIZE(known) != 2)
        return hand_over(twins.graph_chosen, args, count);
    OWNED use = TUPLE(PyTuple_GET_ITEM(known, 0), PyTuple_GET_ITEM(known, 1), requests, padding);
    return use == NULL || PyList_Append(used, use) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *bind_runner(PyObject *module, PyObject *args) {
    PyObject *given[OWNER_COUNT];
    if (!begin_binding(&bound, args)
        || !PyArg_ParseTuple(args, "OO!(OO)", &given[0], &PyDict_Type, &by_manager, &twins.warm_batch, &twins.graph_chosen))
        return NULL;
    return finish_binding(args, given);
}

PyMethodDef runner_functions[] = {READER(warm_batch), READER(graph_chosen), {"bind_runner", bind_runner, METH_VARARGS}, {NULL}};
