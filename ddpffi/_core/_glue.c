/* Compiled into the cffi module: what must not run as Python bytecode. */
#include "_glue.h"

static unsigned long main_thread;

static _Thread_local struct {
  /* What Python code raised underneath this thread's innermost call into the library. */
  PyObject* raised;
  /* The last such exception that a call failed with, and that call's error. */
  PyObject* cause;
  const DdpError* effect;
} kept;

/* Keeps only the first exception, which is the cause. For example, a KeyboardInterrupt turns into
 * another exception on its way through a dispatch mode. */
static void keep_raised(void) {
  if (PyErr_Occurred() == NULL) return;
  if (kept.raised != NULL) {
    PyErr_Clear();
    return;
  }
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != NULL) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  kept.raised = value;
}

static PyObject* exchange(PyObject** place, PyObject* value) {
  PyObject* before = *place;
  *place = value;
  return before;
}

PyObject* enter_library(void) { return exchange(&kept.raised, NULL); }

/* When a dispatch mode raises, torch leaves the exception set and unwinds the C++ stack. */
void leave_library(PyObject* outer, const DdpError* error) {
  keep_raised();
  PyObject* unused = exchange(&kept.raised, outer);
  if (unused != NULL && error != NULL) {
    unused = exchange(&kept.cause, unused);
    kept.effect = error;
  }
  Py_XDECREF(unused);
}

PyObject* take_cause(const DdpError* error, int32_t code) {
  PyObject* cause = NULL;
  if (error != NULL && error == kept.effect) {
    cause = exchange(&kept.cause, NULL);
  } else if (code == DDP_ERROR_INTERRUPTED) {
    /* The call has not returned yet, or was torch's. */
    cause = exchange(&kept.raised, NULL);
  }
  if (cause != NULL && (code == DDP_ERROR_INTERRUPTED || code == DDP_ERROR_CALLBACK)) return cause;
  Py_XDECREF(cause);
  Py_RETURN_NONE;
}

/* cffi's generated code puts every call between these two macros, so redefining them wraps every
 * call. It keeps the return value in a local variable named `result`. For a function that returns
 * nothing there is no such local, and the macro finds this constant. */
static const int result = 0;
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS          \
  {                                     \
    PyObject* _outer = enter_library(); \
    PyThreadState* _save = PyEval_SaveThread();
#define Py_END_ALLOW_THREADS                                                 \
  PyEval_RestoreThread(_save);                                               \
  leave_library(_outer, _Generic(result, DdpError*: result, default: NULL)); \
  }

/* Runs signal handlers, which only the main thread can. Other threads never touch the interpreter
 * here, since it may be shutting down. */
static int32_t run_signal_handlers(void* unused) {
  (void)unused;
  if (PyThread_get_thread_ident() != main_thread || !Py_IsInitialized()) return 0;
  PyGILState_STATE gil = PyGILState_Ensure();
  int interrupted = PyErr_CheckSignals() != 0;
  if (interrupted) {
    PyObject* earlier = exchange(&kept.raised, NULL);
    keep_raised();
    Py_XDECREF(earlier);
  }
  PyGILState_Release(gil);
  return interrupted;
}

static DdpError* glue_handle_signals(unsigned long thread) {
  main_thread = thread;
  return ddpffi_set_interrupt_check(run_signal_handlers, NULL, NULL);
}

/* The call that needed the plug-in raises whatever `locate` raises, such as a failed build. */
static DdpError* locate_plugin(void* locate, const char* name, const char** path) {
  (void)name;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* found = PyObject_CallNoArgs(locate);
  if (found != NULL && found != Py_None) *path = PyBytes_AsString(found);
  bool is_interrupt = found == NULL && !PyErr_ExceptionMatches(PyExc_Exception);
  keep_raised();
  Py_XDECREF(found);
  PyGILState_Release(gil);
  if (found != NULL) return NULL;
  return Error_New(is_interrupt ? DDP_ERROR_INTERRUPTED : DDP_ERROR_CALLBACK,
                   "finding or building the torch plug-in did not finish: run `ddpffi build`");
}

/* Takes the id() of a function that is never freed. */
static DdpError* glue_locate_plugins(uintptr_t locate) {
  return ddpffi_set_plugin_locator(locate_plugin, (void*)locate, NULL);
}

static int64_t py_thread_order(void);

/* The main thread runs no Python here, since a Ctrl-C would be lost in a callback. */
static int64_t order_of_thread(void* unused) {
  (void)unused;
  if (PyThread_get_thread_ident() == main_thread) return 1;
  return Py_IsInitialized() && PyGILState_GetThisThreadState() != NULL ? py_thread_order() : 0;
}

static DdpError* glue_order_threads(void) {
  return ddpffi_set_thread_order(order_of_thread, NULL, NULL);
}

static void py_warn(int32_t kind, const char* message);
static int32_t py_ddp_failed(void* user_data, const DdpError* error);

/* An exception class to raise later. The library cannot throw at the end of a compiled backward. */
static _Thread_local PyObject* postponed;

static void glue_postpone(uintptr_t exception_class) {
  PyGILState_STATE gil = PyGILState_Ensure();
  Py_XDECREF(postponed);
  postponed = Py_NewRef((PyObject*)exception_class);
  PyGILState_Release(gil);
}

/* The thread's next bytecode raises it, so call this only after the Python callback has returned.
 */
static void raise_postponed(void) {
  if (postponed == NULL) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), postponed);
  Py_CLEAR(postponed);
  PyGILState_Release(gil);
}

static int32_t report_failed_backward(void* user_data, const DdpError* error) {
  int32_t reported = py_ddp_failed(user_data, error);
  raise_postponed();
  return reported;
}

static DdpFailureCallback glue_failure_callback(void) { return report_failed_backward; }

/* Set once py_warn has a body, which parallel/_reducer.py gives it. */
static bool python_warns;

static void glue_warn_in_python(void) { python_warns = true; }

/* Other warnings may come while a stuck thread holds the GIL, so they go straight to stderr. */
static void route_warning(void* unused, int32_t kind, const char* message) {
  (void)unused;
  if ((kind == DDP_WARNING_DIVERGENCE || kind == DDP_WARNING_RECOVERY) && python_warns) {
    py_warn(kind, message);
    raise_postponed();
  } else {
    fprintf(stderr, "ddpffi: %s\n", message);
  }
}

static DdpError* glue_route_warnings(void) {
  return ddpffi_set_warning_handler(route_warning, NULL, NULL);
}

static DdpError* py_presync_hook(void* gate);

/* Runs the Python hook if the gate is open. A shut gate skips the hook once, and is reopened. */
static DdpError* pass_gate_if_open(void* gate) {
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* is_open = PyObject_GetAttrString(gate, "is_open");
  int passes = is_open != Py_False;
  if (is_open == NULL || (!passes && PyObject_SetAttrString(gate, "is_open", Py_True) != 0)) {
    PyErr_Clear();
  }
  Py_XDECREF(is_open);
  PyGILState_Release(gil);
  return passes ? py_presync_hook(gate) : NULL;
}

static void release_gate(void* gate) {
  PyGILState_STATE gil = PyGILState_Ensure();
  Py_DECREF((PyObject*)gate);
  PyGILState_Release(gil);
}

/* Takes the id() of a PresyncGate. */
static DdpError* glue_register_gate(DdpReducer* reducer, uintptr_t gate) {
  DdpError* error =
      DDP_register_presync_hook(reducer, pass_gate_if_open, (void*)gate, release_gate);
  PyGILState_STATE gil = PyGILState_Ensure();
  if (error == NULL) Py_INCREF((PyObject*)gate);
  PyGILState_Release(gil);
  return error;
}
