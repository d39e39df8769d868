/* Checked access to our own objects' slots, and access to others' attributes. Before including this, a file lists:
   OWNERS(X) as X(variable's name), in the order in which their classes are bound;
   SLOTS(X) as X(owner, slot, the type that its value must have or NULL), with each owner's slots together;
   NAMES(X) as X(attribute).

   A reader declares `VIEW;` and loads the objects that it needs. The view checks them, and keeps them and their values
   alive, so Python that runs in the middle of the reader cannot change the type of anything that `GET` gives. */

#define OWNER_INDEX(owner) OWNER_##owner,
#define SLOT_INDEX(owner, slot, type) SLOT_##owner##_##slot,
#define DESCRIBE_SLOT(owner, slot, type) {OWNER_##owner, 0, type},
#define NAME_SLOT(owner, slot, type) #slot,
#define DECLARE_NAME(name) PyObject *name;
enum { OWNERS(OWNER_INDEX) OWNER_COUNT };
enum { SLOTS(SLOT_INDEX) SLOT_COUNT };
static Slot slots[] = {SLOTS(DESCRIBE_SLOT)};
static PyTypeObject *kinds[OWNER_COUNT];
static struct { NAMES(DECLARE_NAME) } names;
static PyObject *bound;  /* the arguments of the binding, once it has succeeded */

typedef struct { PyObject *held[SLOT_COUNT + OWNER_COUNT]; } View;
static inline void release_view(View *view) { release_all(view->held, SLOT_COUNT + OWNER_COUNT); }
#define VIEW __attribute__((cleanup(release_view))) View loaded = {0}; View *view = &loaded

#define OBJECT(owner) view->held[SLOT_COUNT + OWNER_##owner]
#define GET(owner, slot) view->held[SLOT_##owner##_##slot]
#define NUMBER(owner, slot) PyLong_AsLongLong(GET(owner, slot))
#define ATTRIBUTE(object, name) attribute(object, names.name)
/* It is false for NULL, and false with an exception for an object that is not as described. */
#define LOAD(owner, object) load_slots(object, kinds[OWNER_##owner], OWNER_##owner, slots, SLOT_COUNT, view->held)
/* It takes the value's reference. */
#define SET(owner, slot, made) \
    store_slot(&SLOT(OBJECT(owner), slots[SLOT_##owner##_##slot].offset), &GET(owner, slot), made)
#define ADD(owner, slot, change) SET(owner, slot, PyLong_FromLongLong(NUMBER(owner, slot) + (change)))

static PyObject *finish_binding(PyObject *args, PyObject **given) {
    static const char *const slot_names[] = {SLOTS(NAME_SLOT)};
    for (int at = 0; at < SLOT_COUNT; at++) {
        if ((slots[at].offset = (int)slot_offset(given[slots[at].owner], slot_names[at])) < 0) return NULL;
        kinds[slots[at].owner] = (PyTypeObject *)given[slots[at].owner];
    }
#define BIND_NAME(name) if ((names.name = PyUnicode_InternFromString(#name)) == NULL) return NULL;
    NAMES(BIND_NAME)
    bound = args;
    Py_RETURN_NONE;
}
