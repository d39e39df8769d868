/* Access to our own objects' slots, and to others' attributes. Before including this, a file lists both:
   SLOTS(X) as X(place of the class in `kinds`, its variable's name, slot), and NAMES(X) as X(attribute). */

#define DECLARE_SLOT(index, owner, slot) Py_ssize_t owner##_##slot;
#define DECLARE_NAME(name) PyObject *name;
static struct { SLOTS(DECLARE_SLOT) } offsets;
static struct { NAMES(DECLARE_NAME) } names;

#define GET(owner, slot) SLOT(owner, offsets.owner##_##slot)
#define NUMBER(owner, slot) PyLong_AsLongLong(GET(owner, slot))
#define ATTRIBUTE(object, name) attribute(object, names.name)

static PyObject *bind_slots_and_names(PyObject **kinds) {
#define BIND_SLOT(index, owner, slot) if ((offsets.owner##_##slot = slot_offset(kinds[index], #slot)) < 0) return NULL;
#define BIND_NAME(name) if ((names.name = PyUnicode_InternFromString(#name)) == NULL) return NULL;
    SLOTS(BIND_SLOT)
    NAMES(BIND_NAME)
    Py_RETURN_NONE;
}
