/* A worker's steps. What is out of the ordinary is handed to the twins: those for vLLM in
   engines/vllm/core/per_step.py, and those for a step of one call in capture/worker/execution.py.

   The end of a step is the first thing to run after the wait for the device, when every cache is cold. So what it needs
   is kept here, and it makes no Python object. */
#include "speedups.h"

static struct { Py_ssize_t engine, rank, step, buckets, tokens, started, ended, is_open, is_warming; } offsets;
static PyTypeObject *steps_kind;
/* Check the class first. The value may be NULL or of any type, so it is only compared, or given to what checks it. */
#define GET(steps, slot) SLOT(steps, offsets.slot)

static PyObject *bound, *steps_bound, *workers, *sample_guard, *worker_name, *tokens_name;
static struct { PyObject *begin_step, *executed, *resume_step, *sampled, *enter_step, *leave_step; } twins;
static int tag;

/* One worker's, since a process seldom has more. */
static struct {
    PyObject *steps;
    PyThreadState *inside;  /* the thread that is in one of the step's calls */
    long long number, rank, tokens, started, ended;
    size_t length;
    char engine[80];  /* as JSON */
} last;

static long long get_integer(PyObject *value) { return has_type(value, &PyLong_Type) ? PyLong_AsLongLong(value) : -1; }

static int set_integer(PyObject **slot, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    if (number == NULL) return -1;
    Py_XSETREF(*slot, number);
    return 0;
}

static void set_flag(PyObject **slot, PyObject *value) { Py_XSETREF(*slot, Py_NewRef(value)); }

static int is_last_step_open(void) {
    if (last.steps == NULL || GET(last.steps, is_open) != Py_True) return 0;
    PyObject *step = GET(last.steps, step);
    int overflow;
    return step != NULL && PyLong_Check(step) && PyLong_AsLongLongAndOverflow(step, &overflow) == last.number;
}

/* Before Python reads an open step. */
static int share(void) {
    OWNED steps = Py_XNewRef(last.steps);
    if (!is_last_step_open()) return 0;
    if (set_integer(&GET(steps, started), last.started) < 0 || set_integer(&GET(steps, ended), last.ended) < 0) return -1;
    return set_integer(&GET(steps, tokens), last.tokens);
}

static int give_back(void) {
    int result = share();
    Py_CLEAR(last.steps);
    return result;
}

static int take_over(PyObject *steps) {
    if (give_back() < 0) return -1;
    if (!begin_record() || !put_value(GET(steps, engine), sizeof last.engine - 2, 0)) return 0;
    const char *engine = record_payload(&last.length);
    if (last.length > sizeof last.engine) return 0;
    memcpy(last.engine, engine, last.length);
    if ((last.rank = get_integer(GET(steps, rank))) == -1 && PyErr_Occurred()) return -1;
    Py_XSETREF(last.steps, Py_NewRef(steps));
    return 1;
}

/* Returns 0 if the twin must do it. */
static int enter(PyObject *steps, long long tokens) {
    if (!has_type(steps, steps_kind)) return -1;
    if (last.inside != NULL) return share();
    int is_ordinary = GET(steps, is_open) == Py_False && GET(steps, is_warming) == Py_False;
    int is_ours = !is_ordinary ? give_back() : last.steps == steps ? 1 : take_over(steps);
    if (is_ours <= 0) return is_ours;
    last.number = get_integer(GET(steps, step)) + 1, last.tokens = tokens;
    if (last.number == 0 && PyErr_Occurred()) return -1;
    if (set_integer(&GET(steps, step), last.number) < 0 || clear(GET(steps, buckets)) < 0) return -1;
    last.inside = PyThreadState_Get();
    set_flag(&GET(steps, is_open), Py_True);
    last.started = last.ended = monotonic_ns();
    return 1;
}

static PyObject *enter_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(steps_bound, count, 2)) return NULL;
    long long tokens = PyLong_AsLongLong(args[1]);
    int is_ours = PyErr_Occurred() ? -1 : enter(args[0], tokens);
    return is_ours < 0 ? NULL : is_ours ? Py_NewRef(Py_True) : CALL(twins.enter_step, args[0], args[1]);
}

static PyObject *begin_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    OWNED worker = PyObject_GetAttr(args[0], worker_name);
    OWNED steps = worker == NULL ? NULL : find_by_id(workers, worker);
    OWNED total = steps == NULL ? NULL : PyObject_GetAttr(args[1], tokens_name);
    long long tokens = total == NULL ? 0 : PyLong_AsLongLong(total);
    if (tokens <= 0) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    int is_ours = enter(steps, tokens);
    return is_ours < 0 ? NULL : is_ours ? Py_NewRef(Py_True) : CALL(twins.begin_step, args[0], args[1]);
}

static int write_step(void) {
    long long numbers[] = {last.number, last.rank, last.started, last.ended};
    int fits = begin_record() && put("[[", 2) && put_integer(tag) && put(",", 1) && put(last.engine, last.length);
    for (size_t at = 0; at < Py_ARRAY_LENGTH(numbers); at++) fits = fits && put(",", 1) && put_integer(numbers[at]);
    return fits && put(",null,", 6) && put_value(GET(last.steps, buckets), 1024, 0) && put(",", 1)
        && put_integer(last.tokens) && put("]]", 2) && end_record_in_journal(1);
}

static PyObject *leave(int ends_step, PyObject *error) {
    last.ended = monotonic_ns(), last.inside = NULL;
    if (error == Py_None && !ends_step) Py_RETURN_NONE;
    if (error == Py_None && is_last_step_open() && write_step()) {
        set_flag(&GET(last.steps, is_open), Py_False);
        Py_RETURN_NONE;
    }
    if (last.steps == NULL) Py_RETURN_NONE;  /* a finaliser has run a step in the middle of this one */
    OWNED steps = Py_NewRef(last.steps);
    return give_back() < 0 ? NULL : PyObject_CallMethod(steps, "end", "(O)", error);
}

static int was_entered_here(PyObject *state) { return state == Py_True && last.inside != NULL; }

static PyObject *leave_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(steps_bound, count, 3)) return NULL;
    return was_entered_here(args[1]) ? leave(1, args[2]) : PyObject_Vectorcall(twins.leave_step, args, 3, NULL);
}

static PyObject *executed(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    if (!was_entered_here(args[0])) return PyObject_Vectorcall(twins.executed, args, 5, NULL);
    return leave(args[3] != Py_None || !is_guard_running(sample_guard), args[4]);
}

static PyObject *resume_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 2)) return NULL;
    OWNED steps = find_by_id(workers, args[0]);
    if (steps == NULL || !has_type(steps, steps_kind) || GET(steps, is_open) == Py_False)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    if (steps == last.steps && last.inside == PyThreadState_Get()) Py_RETURN_NONE;  /* called by `execute_model` */
    if (steps != last.steps || last.inside != NULL || !is_last_step_open())
        return share() < 0 ? NULL : CALL(twins.resume_step, args[0], args[1]);
    last.inside = PyThreadState_Get();
    Py_RETURN_TRUE;
}

static PyObject *sampled(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!can_read(bound, count, 5)) return NULL;
    return was_entered_here(args[0]) ? leave(1, args[4]) : PyObject_Vectorcall(twins.sampled, args, 5, NULL);
}

/* In place of the context variable that the twins set. */
PyObject *worker_in_step(PyObject *module, PyObject *_) {
    return Py_NewRef(last.inside == PyThreadState_Get() && last.steps != NULL ? last.steps : Py_None);
}

static PyObject *bind_steps(PyObject *module, PyObject *args) {
    PyObject *kind;
    bound = NULL;  /* vLLM's readers use these offsets too */
    last.inside = NULL;
    Py_CLEAR(last.steps);
    if (!begin_binding(&steps_bound, args) || !PyArg_ParseTuple(args, "OiOO", &kind, &tag, &twins.enter_step, &twins.leave_step))
        return NULL;
#define BIND(slot) ((offsets.slot = slot_offset(kind, #slot)) >= 0)
    if (!(BIND(engine) && BIND(rank) && BIND(step) && BIND(buckets) && BIND(tokens) && BIND(started) && BIND(ended)
          && BIND(is_open) && BIND(is_warming)))
        return NULL;
    steps_kind = (PyTypeObject *)kind, steps_bound = args;
    Py_RETURN_NONE;
}

static PyObject *bind_worker(PyObject *module, PyObject *args) {
    if (!begin_binding(&bound, args) || !can_read(steps_bound, 0, 0)
        || !PyArg_ParseTuple(args, "O!O(OOOO)", &PyDict_Type, &workers, &sample_guard, &twins.begin_step, &twins.executed,
                             &twins.resume_step, &twins.sampled)
        || !is_guard(sample_guard))
        return NULL;
    if (!((worker_name = PyUnicode_InternFromString("worker"))
          && (tokens_name = PyUnicode_InternFromString("total_num_scheduled_tokens"))))
        return NULL;
    bound = args;
    Py_RETURN_NONE;
}

PyMethodDef worker_functions[] = {
    READER(enter_step), READER(leave_step), READER(begin_step), READER(executed), READER(resume_step), READER(sampled),
    {"worker_in_step", worker_in_step, METH_NOARGS},
    {"bind_steps", bind_steps, METH_VARARGS},
    {"bind_worker", bind_worker, METH_VARARGS},
    {NULL},
};
