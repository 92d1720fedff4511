/* Describes torch tensors, buffers and DLPack producers as the C ABI's tensors. */
#include "_glue.h"

/* Python 3.10 has the buffer protocol of later versions, but leaves it out of its limited API. */
#if Py_LIMITED_API + 0 < 0x030B0000
typedef struct {
  void* buf;
  PyObject* obj;
  Py_ssize_t len;
  Py_ssize_t itemsize;
  int readonly;
  int ndim;
  char* format;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  Py_ssize_t* suboffsets;
  void* internal;
} Py_buffer;
PyAPI_FUNC(int) PyObject_CheckBuffer(PyObject* object);
PyAPI_FUNC(int) PyObject_GetBuffer(PyObject* object, Py_buffer* view, int flags);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer* view);
#define PyBUF_RECORDS_RO 0x1c
#endif

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "a buffer's shape is used as it is");

struct Loan {
  Loan* next;
  PyObject* held;
  bool is_memory;
  Py_buffer view; /* Unused if its `obj` is NULL. */
  int64_t space[];
};

void* borrow_space(Loan** loans, size_t size, PyObject* held) {
  Loan* loan = PyMem_Malloc(sizeof(Loan) + size);
  if (loan == NULL) return PyErr_NoMemory();
  Py_XINCREF(held);
  loan->next = *loans;
  loan->held = held;
  loan->is_memory = false;
  loan->view.obj = NULL;
  *loans = loan;
  return loan->space;
}

void* borrow_items(Loan** loans, PyObject* sequence, size_t item_size, PyObject** items) {
  *items = PySequence_Tuple(sequence);
  if (*items == NULL) return NULL;
  void* space = borrow_space(loans, item_size * (size_t)PyTuple_Size(*items), *items);
  Py_DECREF(*items);
  return space;
}

bool lends_memory(const Loan* loans) {
  while (loans != NULL && !loans->is_memory) loans = loans->next;
  return loans != NULL;
}

void end_loans(Loan* loans) {
  while (loans != NULL) {
    Loan* next = loans->next;
    if (loans->view.obj != NULL) PyBuffer_Release(&loans->view);
    Py_XDECREF(loans->held);
    PyMem_Free(loans);
    loans = next;
  }
}

/* DLPack's type code for a format of the struct module, or -1. The width is the item size. */
static int dtype_code(const char* format) {
  while (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) ++format;
  if (format[0] == '\0' || format[1] != '\0') {
    return strcmp(format, "Zf") == 0 || strcmp(format, "Zd") == 0 ? DDP_COMPLEX64 & 0xff : -1;
  }
  if (*format == 'e' || *format == 'f' || *format == 'd') return DDP_FLOAT32 & 0xff;
  if (strchr("bhilqn", *format) != NULL) return DDP_INT8 & 0xff;
  if (strchr("BHILQNc", *format) != NULL) return DDP_UINT8 & 0xff;
  return *format == '?' ? DDP_BOOL & 0xff : -1;
}

static bool describe_buffer(PyObject* value, DdpTensor* descriptor, Loan** loans) {
  if (borrow_space(loans, 0, value) == NULL) return false;
  (*loans)->is_memory = true;
  Py_buffer* view = &(*loans)->view;
  if (PyObject_GetBuffer(value, view, PyBUF_RECORDS_RO) != 0) {
    view->obj = NULL;
    return false;
  }
  const char* format = view->format != NULL ? view->format : "B";
  const int code = dtype_code(format);
  if (code < 0) {
    PyErr_Format(PyExc_BufferError, "its buffer has the format '%s'", format);
    return false;
  }
  int64_t* strides = NULL;
  if (view->strides != NULL && !(view->ndim == 1 && view->strides[0] == view->itemsize)) {
    strides = borrow_space(loans, sizeof(int64_t) * (size_t)view->ndim, NULL);
    if (strides == NULL) return false;
    for (int axis = 0; axis < view->ndim; ++axis) {
      strides[axis] = view->strides[axis] / view->itemsize;
      if (view->strides[axis] % view->itemsize != 0 && view->shape[axis] > 1) {
        PyErr_Format(PyExc_BufferError, "its stride of %zd bytes is not whole %zd-byte elements",
                     view->strides[axis], view->itemsize);
        return false;
      }
    }
  }
  *descriptor = (DdpTensor){.flags = view->readonly ? DDP_TENSOR_READ_ONLY : 0,
                            .data = view->buf,
                            .dtype = code | (int32_t)view->itemsize * 8 << 8 | 1 << 16,
                            .ndim = view->ndim,
                            .shape = (const int64_t*)view->shape,
                            .strides = strides};
  return true;
}

/* DLPack's DLTensor, and its DLManagedTensorVersioned of major version 1. */
typedef struct {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} PackedTensor;

typedef struct {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  PackedTensor tensor;
} VersionedTensor;

/* DLPack's flags. A copy counts as read-only, since what is written to it would be lost. */
enum { PACKED_READ_ONLY = 1, PACKED_COPY = 2 };

/* Returns a hook's result, which the list keeps alive. */
static PyObject* call_and_hold(PyObject* hook, PyObject* value, Loan** loans) {
  PyObject* result = PyObject_CallFunctionObjArgs(hook, value, NULL);
  const bool is_held = result != NULL && borrow_space(loans, 0, result) != NULL;
  Py_XDECREF(result);
  return is_held ? result : NULL;
}

static bool describe_dlpack(PyObject* value, DdpTensor* descriptor, Loan** loans) {
  PyObject* capsule = NULL;
  int may_share = 0;
  /* The capsule is never consumed, so it goes on owning the memory. */
  PyObject* exported = call_and_hold(hooks.export_dlpack, value, loans);
  if (exported == NULL || !PyArg_ParseTuple(exported, "Op", &capsule, &may_share)) return false;
  (*loans)->is_memory = true;

  const PackedTensor* tensor = NULL;
  /* A capsule without a version cannot say that it may be written to. */
  bool writable = false;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const VersionedTensor* versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major != 1) {
      PyErr_Format(hooks.unsupported_error, "DLPack %u.%u is not supported, only version 1",
                   versioned->major, versioned->minor);
      return false;
    }
    writable = may_share && (versioned->flags & (PACKED_READ_ONLY | PACKED_COPY)) == 0;
    tensor = &versioned->tensor;
  } else if (PyCapsule_IsValid(capsule, "dltensor")) {
    tensor = PyCapsule_GetPointer(capsule, "dltensor");
  } else {
    PyErr_Format(PyExc_TypeError, "__dlpack__ returned %R, not an unused DLPack capsule", capsule);
    return false;
  }
  *descriptor = (DdpTensor){.flags = writable ? 0 : DDP_TENSOR_READ_ONLY,
                            .data = tensor->data + tensor->byte_offset,
                            .dtype = tensor->code | tensor->bits << 8 | tensor->lanes << 16,
                            .ndim = tensor->ndim,
                            .shape = tensor->shape,
                            .strides = tensor->strides,
                            .device_type = tensor->device_type,
                            .device_id = tensor->device_id};
  return true;
}

static bool is_export_refused(void) {
  return PyErr_ExceptionMatches(PyExc_BufferError) || PyErr_ExceptionMatches(PyExc_ValueError) ||
         PyErr_ExceptionMatches(PyExc_TypeError);
}

/* The buffer protocol has no bfloat16, no dates and no GPU memory. Returns false with no exception
 * if there is no other way either. */
static bool describe_without_buffer(PyObject* value, DdpTensor* descriptor, Loan** loans) {
  PyObject* viewed = call_and_hold(hooks.view_as_numbers, value, loans);
  if (viewed == Py_None) {
    return PyObject_HasAttrString(value, "__dlpack__") && describe_dlpack(value, descriptor, loans);
  }
  PyObject* view = NULL;
  int dtype = 0;
  if (viewed == NULL || !PyArg_ParseTuple(viewed, "Oi", &view, &dtype) ||
      !describe_buffer(view, descriptor, loans)) {
    return false;
  }
  descriptor->dtype = dtype;
  return true;
}

static bool describe_array(PyObject* value, DdpTensor* descriptor, Loan** loans) {
  if (describe_buffer(value, descriptor, loans)) return true;
  if (!is_export_refused()) return false;
  PyObject *type, *reason, *traceback;
  PyErr_Fetch(&type, &reason, &traceback);
  const bool described = describe_without_buffer(value, descriptor, loans);
  if (!described && (PyErr_Occurred() == NULL || is_export_refused())) {
    PyErr_Format(hooks.unsupported_error, "this array is not supported: %S", reason);
  }
  Py_XDECREF(type);
  Py_XDECREF(reason);
  Py_XDECREF(traceback);
  return described;
}

/* Returns `tensor._cdata`. For an exact torch.Tensor it calls the cached getter, because looking
 * the attribute up costs 2% of a small call. */
static PyObject* cdata_of(PyObject* tensor) {
  static PyObject* name;
  static PyObject* attribute;
  static descrgetfunc get;
  if (name == NULL && (name = PyUnicode_InternFromString("_cdata")) == NULL) return NULL;
  if ((PyObject*)Py_TYPE(tensor) != hooks.tensor_type) return PyObject_GetAttr(tensor, name);
  if (get == NULL) {
    if ((attribute = PyObject_GetAttr(hooks.tensor_type, name)) == NULL) return NULL;
    /* ISO C has no cast from a data pointer to a function pointer. */
    const void* slot = PyType_GetSlot(Py_TYPE(attribute), Py_tp_descr_get);
    memcpy((void*)&get, (const void*)&slot, sizeof get);
  }
  return get(attribute, tensor, hooks.tensor_type);
}

static bool describe_torch(PyObject* value, DdpTensor* descriptor) {
  PyObject* address = cdata_of(value);
  if (address == NULL) return false;
  *descriptor = (DdpTensor){.kind = DDP_TENSOR_IMPL, .data = PyLong_AsVoidPtr(address)};
  Py_DECREF(address);
  return descriptor->data != NULL || PyErr_Occurred() == NULL;
}

bool describe_tensor(PyObject* value, DdpTensor* descriptor, Loan** loans) {
  PyObject* tensor_type = hooks.tensor_type;
  if (tensor_type != NULL && PyObject_TypeCheck(value, (PyTypeObject*)tensor_type)) {
    return describe_torch(value, descriptor);
  }
  if (PyObject_CheckBuffer(value)) return describe_array(value, descriptor, loans);
  /* isinstance() also accepts a proxy whose __class__ is torch.Tensor. */
  const int is_tensor = tensor_type == NULL ? 0 : PyObject_IsInstance(value, tensor_type);
  if (is_tensor != 0) return is_tensor > 0 && describe_torch(value, descriptor);
  if (PyObject_HasAttrString(value, "__dlpack__")) {
    return describe_dlpack(value, descriptor, loans);
  }
  raise_wrong_type("a torch tensor, a NumPy array, a DLPack producer or a buffer", value);
  return false;
}
