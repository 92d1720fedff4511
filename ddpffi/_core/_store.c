/* The calls on a store's keys. Each function takes the handle's address and then the arguments of
 * its C function. A key or value that is not a plain str or bytes is converted by a hook. */
#include <string.h>

#include "_glue.h"

/* The state of one call. Once one argument's conversion has failed, the later ones do nothing. */
typedef struct {
  DdpStore* store;
  bool failed;
  Loan* loans;
} Call;

typedef struct {
  const char** items;
  int64_t count;
} Keys;

/* Returns zero or more bytes of space, and keeps `made` (a new reference) until the call ends. */
static void* hold(Call* call, PyObject* made, size_t size) {
  void* space = made == NULL ? NULL : borrow_space(&call->loans, size, made);
  Py_XDECREF(made);
  call->failed = space == NULL;
  return space;
}

/* The slice's data is NULL unless `text` is a str that UTF-8 can hold, or bytes. */
static DdpSlice plain_text(PyObject* text) {
  Py_ssize_t size = 0;
  const char* data = NULL;
  if (PyUnicode_CheckExact(text)) {
    data = PyUnicode_AsUTF8AndSize(text, &size);
    if (data == NULL) PyErr_Clear();
  } else if (PyBytes_Check(text)) {
    data = PyBytes_AsString(text);
    size = PyBytes_Size(text);
  }
  return (DdpSlice){data, size};
}

static const char* key(Call* call, PyObject* text) {
  if (call->failed) return NULL;
  const DdpSlice plain = plain_text(text);
  if (plain.data != NULL && strlen(plain.data) == (size_t)plain.size) return plain.data;
  PyObject* encoded = PyObject_CallFunction(hooks.to_text, "Os", text, "a key");
  return hold(call, encoded, 0) == NULL ? NULL : PyBytes_AsString(encoded);
}

static DdpSlice value(Call* call, PyObject* given) {
  DdpSlice slice = {NULL, 0};
  if (call->failed || (slice = plain_text(given)).data != NULL) return slice;
  PyObject* lent = PyObject_CallFunctionObjArgs(hooks.lend_value, given, NULL);
  if (hold(call, lent, 0) == NULL) return slice;
  return (DdpSlice){PyLong_AsVoidPtr(PyTuple_GetItem(lent, 0)),
                    PyLong_AsLongLong(PyTuple_GetItem(lent, 1))};
}

/* As borrow_items, but it refuses text, which Python would take for a list of characters. */
static void* hold_list(Call* call, PyObject* list, const char* name, size_t item_size,
                       PyObject** items) {
  if (call->failed) return NULL;
  void* space = NULL;
  if (PyUnicode_Check(list) || PyBytes_Check(list)) {
    PyErr_Format(PyExc_TypeError, "%s must be a list, not one %s", name,
                 PyBytes_Check(list) ? "bytes" : "str");
  } else {
    space = borrow_items(&call->loans, list, item_size, items);
  }
  call->failed = space == NULL;
  return space;
}

static Keys keys(Call* call, PyObject* sequence) {
  PyObject* items = NULL;
  const char** space = hold_list(call, sequence, "keys", sizeof *space, &items);
  const Py_ssize_t count = space == NULL ? 0 : PyTuple_Size(items);
  for (Py_ssize_t index = 0; index < count; ++index) {
    space[index] = key(call, PyTuple_GetItem(items, index));
  }
  return (Keys){space, count};
}

/* Returns the contents of `bytes`, and frees it. Once an exception is set, it only frees. */
static PyObject* take_bytes(DdpBytes* bytes) {
  DdpSlice view = {NULL, 0};
  Error_Free(Bytes_view(bytes, &view));
  PyObject* taken = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(view.data, view.size);
  Error_Free(Bytes_Free(bytes));
  return taken;
}

/* The other arguments are evaluated without the GIL. It returns from the function if it fails. */
#define SUBMIT(function, ...)                           \
  if (call->failed) return NULL;                        \
  PyObject* outer = enter_library();                    \
  PyThreadState* state = PyEval_SaveThread();           \
  DdpError* error = function(call->store, __VA_ARGS__); \
  PyEval_RestoreThread(state);                          \
  leave_library(outer, error);                          \
  if (error != NULL) return raise_through(hooks.raise_store_error, error)

#define OPERATION(name)                                                            \
  static PyObject* submit_##name(Call* call, PyObject* const* args);               \
  static PyObject* call_##name(PyObject* Py_UNUSED(module), PyObject* const* args, \
                               Py_ssize_t Py_UNUSED(count)) {                      \
    Call call = {PyLong_AsVoidPtr(args[0]), false, NULL};                          \
    PyObject* outcome = submit_##name(&call, args + 1);                            \
    end_loans(call.loans);                                                         \
    return outcome;                                                                \
  }                                                                                \
  static PyObject* submit_##name(Call* call, PyObject* const* args)

OPERATION(set) {
  const char* name = key(call, args[0]);
  const DdpSlice given = value(call, args[1]);
  SUBMIT(Store_set, name, given.data, given.size);
  Py_RETURN_NONE;
}

OPERATION(append) {
  const char* name = key(call, args[0]);
  const DdpSlice given = value(call, args[1]);
  SUBMIT(Store_append, name, given.data, given.size);
  Py_RETURN_NONE;
}

OPERATION(get) {
  const char* name = key(call, args[0]);
  DdpBytes* found = NULL;
  SUBMIT(Store_get, name, &found);
  return take_bytes(found);
}

OPERATION(add) {
  const char* name = key(call, args[0]);
  int64_t amount = 0, total = 0;
  call->failed = call->failed || !to_number(args[1], "amount", &amount);
  SUBMIT(Store_add, name, amount, &total);
  return PyLong_FromLongLong(total);
}

OPERATION(compare_set) {
  const char* name = key(call, args[0]);
  const DdpSlice expected = value(call, args[1]);
  const DdpSlice desired = value(call, args[2]);
  DdpBytes* current = NULL;
  SUBMIT(Store_compare_set, name, expected.data, expected.size, desired.data, desired.size,
         &current);
  return take_bytes(current);
}

OPERATION(delete_key) {
  const char* name = key(call, args[0]);
  int32_t existed = 0;
  SUBMIT(Store_delete_key, name, &existed);
  return PyBool_FromLong(existed);
}

OPERATION(wait) {
  const Keys names = keys(call, args[0]);
  const int64_t timeout_ms = call->failed ? -1 : to_milliseconds(args[1]);
  call->failed = timeout_ms < 0;
  SUBMIT(Store_wait, names.items, names.count, timeout_ms);
  Py_RETURN_NONE;
}

OPERATION(check) {
  const Keys names = keys(call, args[0]);
  int32_t all_exist = 0;
  SUBMIT(Store_check, names.items, names.count, &all_exist);
  return PyBool_FromLong(all_exist);
}

OPERATION(multi_get) {
  const Keys names = keys(call, args[0]);
  if (call->failed) return NULL;
  DdpBytes** found = hold(call, Py_NewRef(Py_None), sizeof(DdpBytes*) * (size_t)names.count);
  SUBMIT(Store_multi_get, names.items, names.count, found);
  PyObject* values = PyList_New(names.count);
  for (Py_ssize_t index = 0; index < names.count; ++index) {
    PyObject* taken = take_bytes(found[index]);
    if (taken == NULL) Py_CLEAR(values);
    if (values != NULL) PyList_SetItem(values, index, taken);
  }
  return values;
}

OPERATION(multi_set) {
  const Keys names = keys(call, args[0]);
  PyObject* items = NULL;
  DdpSlice* values = hold_list(call, args[1], "values", sizeof *values, &items);
  if (values == NULL) return NULL;
  if (PyTuple_Size(items) != names.count) {
    char text[80];
    PyOS_snprintf(text, sizeof text, "got %lld keys but %zd values", (long long)names.count,
                  PyTuple_Size(items));
    return raise_error(Error_New(DDP_ERROR_INVALID_ARGUMENT, text));
  }
  for (Py_ssize_t index = 0; index < names.count; ++index) {
    values[index] = value(call, PyTuple_GetItem(items, index));
  }
  SUBMIT(Store_multi_set, names.items, values, names.count);
  Py_RETURN_NONE;
}

#define METHOD(name) {"store_" #name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}

PyMethodDef store_methods[] = {
    METHOD(set),         METHOD(append),     METHOD(get),           METHOD(add),
    METHOD(compare_set), METHOD(delete_key), METHOD(wait),          METHOD(check),
    METHOD(multi_get),   METHOD(multi_set),  {NULL, NULL, 0, NULL},
};
