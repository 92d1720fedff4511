/* The module `_calls`: collectives and messages, from Python's arguments to the C ABI's.
 *
 * Each function takes the group, its handle's address, the timeout and `async_op`, and then the
 * arguments of its C function. Only the package calls them. Anything but the plainest number or
 * reduce op is converted by a hook, in Python. */
#include "_glue.h"

struct Hooks hooks;

PyObject* raise_through(PyObject* hook, DdpError* error) {
  Py_XDECREF(PyObject_CallFunction(hook, "K", (unsigned long long)(uintptr_t)error));
  return NULL;
}

PyObject* raise_error(DdpError* error) { return raise_through(hooks.raise_error, error); }

void raise_wrong_type(const char* expected, PyObject* value) {
  PyObject* name = PyObject_GetAttrString((PyObject*)Py_TYPE(value), "__name__");
  if (name != NULL) PyErr_Format(PyExc_TypeError, "expected %s, not %S", expected, name);
  Py_XDECREF(name);
}

/* Converts and releases a hook's result. Returns -1 if that is NULL. */
static int64_t take_integer(PyObject* integer) {
  const int64_t value = integer == NULL ? -1 : PyLong_AsLongLong(integer);
  Py_XDECREF(integer);
  return value;
}

bool to_number(PyObject* value, const char* name, int64_t* number) {
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) return true;
  }
  *number = take_integer(PyObject_CallFunction(hooks.to_int64, "Os", value, name));
  return PyErr_Occurred() == NULL;
}

int64_t to_milliseconds(PyObject* timeout) {
  /* The last conversion is cached, because a loop passes the same object each time. */
  static PyObject* last;
  static int64_t last_ms;
  if (timeout == Py_None) return 0;
  if (timeout == last) return last_ms;
  const int64_t ms =
      take_integer(PyObject_CallFunctionObjArgs(hooks.to_milliseconds, timeout, NULL));
  const bool is_immutable = PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout) ||
                            (PyObject*)Py_TYPE(timeout) == hooks.timedelta_type;
  if (ms >= 0 && is_immutable) {
    Py_XDECREF(last);
    last = Py_NewRef(timeout);
    last_ms = ms;
  }
  return ms;
}

/* The state of one call. Once one argument's conversion has failed, the later ones do nothing. */
typedef struct {
  PyObject* const* args;
  bool failed;
  DdpGroup* group;
  DdpCallOptions given;
  const DdpCallOptions* options;
  DdpWork* started;
  DdpWork** work;    /* NULL for a blocking call. */
  PyObject* outputs; /* A list, for an asynchronous call. */
  Loan* loans;
  /* Stack space for two descriptors, so that most calls allocate nothing. */
  DdpTensor* nearby;
  /* For a send or a receive: whether it sends, the other rank and the tag. */
  PyObject* sending;
  int64_t peer, tag;
} Call;

typedef struct {
  const DdpTensor* items;
  int64_t count;
} Tensors;

typedef struct {
  const int64_t* items;
  int64_t count;
} Numbers;

enum { GROUP, HANDLE, TIMEOUT, ASYNC_OP, FIRST };
enum { ONE = 1, LIST = 2, WRITTEN = 4 };

/* Returns the arguments of the C function. Setting each field is faster than zeroing the struct. */
static PyObject* const* begin(Call* call, DdpTensor* nearby, PyObject* const* args) {
  call->args = args;
  call->group = PyLong_AsVoidPtr(args[HANDLE]);
  call->given = (DdpCallOptions){.struct_size = sizeof call->given};
  call->options = NULL;
  call->started = NULL;
  call->work = NULL;
  call->outputs = call->sending = NULL;
  call->loans = NULL;
  call->nearby = nearby;
  call->peer = call->tag = 0;
  const int is_async = args[ASYNC_OP] == Py_False ? 0 : PyObject_IsTrue(args[ASYNC_OP]);
  if (is_async > 0) {
    call->work = &call->started;
    call->outputs = PyList_New(0);
  }
  call->failed = is_async != 0 && call->outputs == NULL;
  return args + FIRST;
}

static int64_t number(Call* call, PyObject* value, const char* name) {
  int64_t converted = 0;
  call->failed = call->failed || !to_number(value, name, &converted);
  return converted;
}

static void* hold_items(Call* call, PyObject* sequence, size_t item_size, PyObject** items) {
  void* space = borrow_items(&call->loans, sequence, item_size, items);
  call->failed = space == NULL;
  return space;
}

static Numbers numbers(Call* call, PyObject* values, const char* name) {
  if (call->failed || values == Py_None) return (Numbers){NULL, 0};
  PyObject* items = NULL;
  int64_t* space = hold_items(call, values, sizeof(int64_t), &items);
  const Py_ssize_t count = call->failed ? 0 : PyTuple_Size(items);
  for (Py_ssize_t index = 0; index < count; ++index) {
    space[index] = number(call, PyTuple_GetItem(items, index), name);
  }
  return (Numbers){space, count};
}

static void convert_tensor(Call* call, PyObject* value, int form, DdpTensor* descriptor) {
  call->failed = !describe_tensor(value, descriptor, &call->loans) ||
                 (call->outputs != NULL && (form & WRITTEN) && PyList_Append(call->outputs, value));
}

static Tensors tensors(Call* call, PyObject* value, int form) {
  if (call->failed) return (Tensors){NULL, 0};
  const bool is_list = (form & LIST) && (PyList_Check(value) || PyTuple_Check(value));
  if (!is_list && (form & ONE)) {
    DdpTensor* descriptor = call->nearby++;
    convert_tensor(call, value, form, descriptor);
    return (Tensors){descriptor, 1};
  }
  if (!is_list) {
    raise_wrong_type("a list of tensors", value);
    call->failed = true;
    return (Tensors){NULL, 0};
  }
  PyObject* items = NULL;
  DdpTensor* space = hold_items(call, value, sizeof(DdpTensor), &items);
  const Py_ssize_t count = call->failed ? 0 : PyTuple_Size(items);
  for (Py_ssize_t index = 0; index < count && !call->failed; ++index) {
    convert_tensor(call, PyTuple_GetItem(items, index), form, &space[index]);
  }
  return (Tensors){space, count};
}

static const DdpTensor* input(Call* call, PyObject* value) {
  return tensors(call, value, ONE).items;
}

static const DdpTensor* output(Call* call, PyObject* value) {
  return tensors(call, value, ONE | WRITTEN).items;
}

static int32_t reduce_op(Call* call, PyObject* op) {
  if (call->failed) return 0;
  int known = (PyObject*)Py_TYPE(op) == hooks.reduce_op_type ? (int)PyLong_AsLong(op) : -1;
  if (known >= 0 && known != DDP_PREMUL_SUM) return known;
  PyObject* pair = PyObject_CallFunctionObjArgs(hooks.to_reduce_op, op, NULL);
  call->failed = pair == NULL || !PyArg_ParseTuple(pair, "id", &known, &call->given.premul_factor);
  call->options = &call->given;
  Py_XDECREF(pair);
  return known;
}

/* Tells the peers of the exception that is set, so that they do not wait. */
static void refuse(const Call* call) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject* group = call->args[GROUP];
  PyObject* done = call->sending == NULL
                       ? PyObject_CallFunctionObjArgs(hooks.refuse, group, error, NULL)
                       : PyObject_CallFunction(hooks.refuse, "OOOLL", group, error, call->sending,
                                               (long long)call->peer, (long long)call->tag);
  if (done != NULL) {
    Py_DECREF(done);
    PyErr_Restore(type, error, traceback);
    return;
  }
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
}

/* Converts the timeout, and returns whether the call can be made. */
static bool is_ready(Call* call) {
  if (!call->failed && call->args[TIMEOUT] != Py_None) {
    call->given.timeout_ms = to_milliseconds(call->args[TIMEOUT]);
    call->failed = call->given.timeout_ms < 0;
    call->options = &call->given;
  }
  if (call->failed) refuse(call);
  return !call->failed;
}

/* Returns None or a Work. */
static PyObject* finish(Call* call, DdpError* error) {
  PyObject* outcome = NULL;
  if (call->started != NULL) {
    outcome = new_work(call->started, call->loans, call->outputs, call->args[GROUP]);
  } else {
    end_loans(call->loans);
    if (!call->failed) outcome = error != NULL ? raise_error(error) : Py_NewRef(Py_None);
  }
  Py_XDECREF(call->outputs);
  return outcome;
}

/* The other arguments are evaluated without the GIL. */
#define SUBMIT(function, ...)                   \
  DdpError* error = NULL;                       \
  if (is_ready(call)) {                         \
    PyObject* outer = enter_library();          \
    PyThreadState* state = PyEval_SaveThread(); \
    error = function(call->group, __VA_ARGS__); \
    PyEval_RestoreThread(state);                \
    leave_library(outer, error);                \
  }                                             \
  return finish(call, error)

#define OPERATION(name)                                                            \
  static PyObject* submit_##name(Call* call, PyObject* const* args);               \
  static PyObject* call_##name(PyObject* Py_UNUSED(module), PyObject* const* args, \
                               Py_ssize_t Py_UNUSED(count)) {                      \
    Call call;                                                                     \
    DdpTensor nearby[2];                                                           \
    return submit_##name(&call, begin(&call, nearby, args));                       \
  }                                                                                \
  static PyObject* submit_##name(Call* call, PyObject* const* args)

OPERATION(all_reduce) {
  const Tensors replicas = tensors(call, args[0], ONE | LIST | WRITTEN);
  const int32_t op = reduce_op(call, args[1]);
  SUBMIT(PG_allreduce, replicas.items, replicas.count, op, call->options, call->work);
}

OPERATION(all_reduce_coalesced) {
  const Tensors all = tensors(call, args[0], LIST | WRITTEN);
  const int32_t op = reduce_op(call, args[1]);
  SUBMIT(PG_allreduce_coalesced, all.items, all.count, op, call->options, call->work);
}

OPERATION(broadcast) {
  const Tensors replicas = tensors(call, args[0], ONE | LIST | WRITTEN);
  const int64_t root = number(call, args[1], "src");
  call->given.root_tensor = number(call, args[2], "root_tensor");
  if (call->given.root_tensor != 0) call->options = &call->given;
  SUBMIT(PG_broadcast, replicas.items, replicas.count, root, call->options, call->work);
}

OPERATION(broadcast_coalesced) {
  const Tensors all = tensors(call, args[0], LIST | WRITTEN);
  const int64_t size = number(call, args[1], "buffer_size");
  const int64_t root = number(call, args[2], "src");
  SUBMIT(PG_broadcast_coalesced, all.items, all.count, size, root, call->options, call->work);
}

OPERATION(reduce) {
  const DdpTensor* tensor = output(call, args[0]);
  const int64_t root = number(call, args[1], "dst");
  const int32_t op = reduce_op(call, args[2]);
  SUBMIT(PG_reduce, tensor, root, op, call->options, call->work);
}

OPERATION(all_gather) {
  const Tensors out = tensors(call, args[0], LIST | WRITTEN);
  const DdpTensor* in = input(call, args[1]);
  SUBMIT(PG_allgather, out.items, out.count, in, call->options, call->work);
}

OPERATION(all_gather_into_tensor) {
  const DdpTensor* out = output(call, args[0]);
  const DdpTensor* in = input(call, args[1]);
  SUBMIT(PG_allgather_into_tensor, out, in, call->options, call->work);
}

OPERATION(gather) {
  const Tensors out = tensors(call, args[0], LIST | WRITTEN);
  const DdpTensor* in = input(call, args[1]);
  const int64_t root = number(call, args[2], "dst");
  SUBMIT(PG_gather, out.items, out.count, in, root, call->options, call->work);
}

OPERATION(scatter) {
  const DdpTensor* out = output(call, args[0]);
  const Tensors in = tensors(call, args[1], LIST);
  const int64_t root = number(call, args[2], "src");
  SUBMIT(PG_scatter, out, in.items, in.count, root, call->options, call->work);
}

OPERATION(reduce_scatter) {
  const DdpTensor* out = output(call, args[0]);
  const Tensors in = tensors(call, args[1], LIST);
  const int32_t op = reduce_op(call, args[2]);
  SUBMIT(PG_reduce_scatter, out, in.items, in.count, op, call->options, call->work);
}

OPERATION(reduce_scatter_tensor) {
  const DdpTensor* out = output(call, args[0]);
  const DdpTensor* in = input(call, args[1]);
  const int32_t op = reduce_op(call, args[2]);
  SUBMIT(PG_reduce_scatter_tensor, out, in, op, call->options, call->work);
}

OPERATION(all_to_all) {
  const Tensors out = tensors(call, args[0], LIST | WRITTEN);
  const Tensors in = tensors(call, args[1], LIST);
  SUBMIT(PG_alltoall, out.items, out.count, in.items, in.count, call->options, call->work);
}

OPERATION(all_to_all_single) {
  const DdpTensor* out = output(call, args[0]);
  const DdpTensor* in = input(call, args[1]);
  const Numbers received = numbers(call, args[2], "an output split");
  const Numbers sent = numbers(call, args[3], "an input split");
  SUBMIT(PG_alltoall_single, out, in, received.items, received.count, sent.items, sent.count,
         call->options, call->work);
}

OPERATION(barrier) {
  (void)args;
  SUBMIT(PG_barrier, call->options, call->work);
}

/* If the rank or the tag is invalid, no peer can be told of the failure. */
static bool convert_peer_and_tag(Call* call, PyObject* const* args, PyObject* sending) {
  call->sending = sending;
  call->peer = number(call, args[1], "the other rank");
  call->tag = number(call, args[2], "the tag");
  return !call->failed;
}

OPERATION(send) {
  if (!convert_peer_and_tag(call, args, Py_True)) return finish(call, NULL);
  const DdpTensor* in = input(call, args[0]);
  SUBMIT(PG_send, in, call->peer, call->tag, call->options, call->work);
}

static PyObject* receive(Call* call, PyObject* tensor, int64_t* sender) {
  const DdpTensor* out = output(call, tensor);
  SUBMIT(PG_recv, out, call->peer, call->tag, call->options, sender, call->work);
}

/* A blocking receive returns the sender. */
OPERATION(recv) {
  if (!convert_peer_and_tag(call, args, Py_False)) return finish(call, NULL);
  int64_t sender = 0;
  PyObject* outcome = receive(call, args[0], &sender);
  if (outcome != Py_None) return outcome;
  Py_DECREF(outcome);
  return PyLong_FromLongLong(sender);
}

/* (value, address of a DdpTensor) -> what must stay alive while the descriptor is in use */
static PyObject* describe(PyObject* Py_UNUSED(module), PyObject* args) {
  PyObject* value = NULL;
  unsigned long long address = 0;
  Loan* loans = NULL;
  if (!PyArg_ParseTuple(args, "OK", &value, &address)) return NULL;
  if (!describe_tensor(value, (DdpTensor*)(uintptr_t)address, &loans)) {
    end_loans(loans);
    return NULL;
  }
  return loans == NULL ? Py_NewRef(value) : new_pending(NULL, loans);
}

/* (address of a DdpError or 0, code) */
static PyObject* cause_of(PyObject* Py_UNUSED(module), PyObject* args) {
  unsigned long long address = 0;
  int code = 0;
  if (!PyArg_ParseTuple(args, "Ki", &address, &code)) return NULL;
  return take_cause((const DdpError*)(uintptr_t)address, code);
}

#define HOOK(name) {#name, &hooks.name}

/* (**hooks) */
static PyObject* connect_hooks(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(args),
                               PyObject* given) {
  static const struct {
    const char* name;
    PyObject** place;
  } known[] = {HOOK(to_int64),      HOOK(to_milliseconds), HOOK(timedelta_type),
               HOOK(raise_error),   HOOK(tensor_type),     HOOK(unsupported_error),
               HOOK(export_dlpack), HOOK(reduce_op_type),  HOOK(to_reduce_op),
               HOOK(refuse),        HOOK(work_type),       HOOK(view_as_numbers),
               HOOK(to_text),       HOOK(lend_value),      HOOK(raise_store_error)};
  for (size_t index = 0; given != NULL && index < sizeof known / sizeof *known; ++index) {
    PyObject* hook = PyDict_GetItemString(given, known[index].name);
    if (hook != NULL) *known[index].place = Py_NewRef(hook);
  }
  Py_RETURN_NONE;
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    METHOD(all_reduce),
    METHOD(all_reduce_coalesced),
    METHOD(broadcast),
    METHOD(broadcast_coalesced),
    METHOD(reduce),
    METHOD(all_gather),
    METHOD(all_gather_into_tensor),
    METHOD(gather),
    METHOD(scatter),
    METHOD(reduce_scatter),
    METHOD(reduce_scatter_tensor),
    METHOD(all_to_all),
    METHOD(all_to_all_single),
    METHOD(barrier),
    METHOD(send),
    METHOD(recv),
    {"describe", describe, METH_VARARGS, NULL},
    {"cause_of", cause_of, METH_VARARGS, NULL},
    {"connect", (PyCFunction)(void (*)(void))connect_hooks, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ddpffi._calls", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__calls(void) {
  PyObject* module = PyModule_Create(&definition);
  if (module != NULL && PyModule_AddFunctions(module, pending_methods) != 0) Py_CLEAR(module);
  if (module != NULL && PyModule_AddFunctions(module, store_methods) != 0) Py_CLEAR(module);
  return module;
}
