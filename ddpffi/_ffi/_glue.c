/* Compiled into the cffi module: what must not run as Python bytecode. */
#include <Python.h>

#include "ddpffi.h"

static unsigned long main_thread;
/* What Python code raised underneath this thread's call into the library. */
static _Thread_local PyObject* raised;

/* The first is the cause: Ctrl-C becomes another exception on its way through a dispatch mode. */
static void keep_raised(void) {
  if (PyErr_Occurred() == NULL) return;
  if (raised != NULL) {
    PyErr_Clear();
    return;
  }
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != NULL) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  raised = value;
}

/* When a dispatch mode raises, torch leaves the exception set and unwinds the C++ stack. cffi ends
 * every call with this macro, and must not return a result while an exception is set. */
#undef Py_END_ALLOW_THREADS
#define Py_END_ALLOW_THREADS   \
  PyEval_RestoreThread(_save); \
  keep_raised();               \
  }

/* Runs signal handlers, which only the main thread can. Other threads never touch the interpreter
 * here, since it may be shutting down. */
static int32_t run_signal_handlers(void* unused) {
  (void)unused;
  if (PyThread_get_thread_ident() != main_thread || !Py_IsInitialized()) return 0;
  PyGILState_STATE gil = PyGILState_Ensure();
  int interrupted = PyErr_CheckSignals() != 0;
  if (interrupted) {
    Py_CLEAR(raised);
    keep_raised();
  }
  PyGILState_Release(gil);
  return interrupted;
}

static DdpError* glue_watch_signals(unsigned long thread) {
  main_thread = thread;
  return ddpffi_set_interrupt_check(run_signal_handlers, NULL, NULL);
}

static void py_warn_of_divergence(const char* message);

/* Other warnings may come while a stuck thread holds Python's lock, so they do not wait for it. */
static void route_warning(void* unused, int32_t kind, const char* message) {
  (void)unused;
  if (kind == DDP_WARNING_DIVERGENCE) {
    py_warn_of_divergence(message);
  } else {
    fprintf(stderr, "ddpffi: %s\n", message);
  }
}

static DdpError* glue_route_warnings(void) {
  return ddpffi_set_warning_handler(route_warning, NULL, NULL);
}

/* Appends the exception that was kept, if any, to the list with this id(). */
static void glue_take_raised(uintptr_t list) {
  PyGILState_STATE gil = PyGILState_Ensure();
  if (raised != NULL) {
    if (PyList_Append((PyObject*)list, raised) != 0) PyErr_Clear();
    Py_CLEAR(raised);
  }
  PyGILState_Release(gil);
}

/* For ffi.gc. A finalizer in Python would swallow a Ctrl-C that arrived while it ran. */
static void glue_drop_work(DdpWork* work) { Error_Free(Work_Free(work)); }

/* The commonest blocking calls on torch tensors. Building their descriptors in Python would take
 * longer than a small collective does. */
#define TORCH_TENSOR(impl) (&(DdpTensor){.kind = DDP_TENSOR_IMPL, .data = (void*)(impl)})

static DdpError* glue_allreduce(DdpGroup* group, uintptr_t tensor, int32_t op) {
  return PG_allreduce(group, TORCH_TENSOR(tensor), 1, op, NULL, NULL);
}

static DdpError* glue_broadcast(DdpGroup* group, uintptr_t tensor, int64_t root) {
  return PG_broadcast(group, TORCH_TENSOR(tensor), 1, root, NULL, NULL);
}

static DdpError* glue_allgather_into_tensor(DdpGroup* group, uintptr_t output, uintptr_t input) {
  return PG_allgather_into_tensor(group, TORCH_TENSOR(output), TORCH_TENSOR(input), NULL, NULL);
}

static DdpError* glue_reduce_scatter_tensor(DdpGroup* group, uintptr_t output, uintptr_t input,
                                            int32_t op) {
  return PG_reduce_scatter_tensor(group, TORCH_TENSOR(output), TORCH_TENSOR(input), op, NULL, NULL);
}

static DdpError* glue_alltoall_single(DdpGroup* group, uintptr_t output, uintptr_t input) {
  return PG_alltoall_single(group, TORCH_TENSOR(output), TORCH_TENSOR(input), NULL, 0, NULL, 0,
                            NULL, NULL);
}
