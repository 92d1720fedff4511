/* A pending call: its work, and what the work borrows. */
#include "_glue.h"

typedef struct {
  DdpWork* work;
  Loan* loans;
} Pending;

static const char kPendingName[] = "ddpffi pending call";

static void end_loans_on_any_thread(void* loans) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  end_loans(loans);
  PyGILState_Release(gil);
}

static Loan* take_loans(Pending* pending) {
  Loan* loans = pending->loans;
  pending->loans = NULL;
  return loans;
}

/* Work goes on after its handle is freed, so borrowed memory must stay alive until it ends. */
static void free_work(DdpWork* work, Loan* loans) {
  if (work != NULL && lends_memory(loans)) {
    DdpError* error = Work_FreeAndRelease(work, loans, end_loans_on_any_thread);
    /* After any other error the work is still pending, so its memory is leaked. */
    if (Error_code(error) != DDP_ERROR_CLOSED) loans = NULL;
    Error_Free(error);
  } else if (work != NULL) {
    Error_Free(Work_Free(work));
  }
  end_loans(loans);
}

/* In C, because a finalizer in Python would swallow a Ctrl-C that arrived while it ran. */
static void destroy_pending(PyObject* capsule) {
  Pending* pending = PyCapsule_GetPointer(capsule, kPendingName);
  free_work(pending->work, pending->loans);
  PyMem_Free(pending);
}

PyObject* new_pending(DdpWork* work, Loan* loans) {
  Pending* pending = PyMem_Malloc(sizeof(Pending));
  PyObject* capsule = NULL;
  if (pending != NULL) {
    *pending = (Pending){work, loans};
    capsule = PyCapsule_New(pending, kPendingName, destroy_pending);
  }
  if (capsule != NULL) return capsule;
  PyMem_Free(pending);
  free_work(work, loans);
  return PyErr_NoMemory();
}

static bool set_attribute(PyObject* object, PyObject** name, const char* text, PyObject* value) {
  if (*name == NULL) *name = PyUnicode_InternFromString(text);
  return *name != NULL && PyObject_SetAttr(object, *name, value) == 0;
}

PyObject* new_work(DdpWork* work, Loan* loans, PyObject* outputs, PyObject* group) {
  static PyObject* names[3];
  PyObject* pending = new_pending(work, loans);
  PyObject* made = pending == NULL ? NULL : PyType_GenericAlloc((PyTypeObject*)hooks.work_type, 0);
  if (made != NULL && !(set_attribute(made, &names[0], "_pending", pending) &&
                        set_attribute(made, &names[1], "_outputs", outputs) &&
                        set_attribute(made, &names[2], "_group", group))) {
    Py_CLEAR(made);
  }
  Py_XDECREF(pending);
  return made;
}

static PyObject* address_of(PyObject* Py_UNUSED(module), PyObject* capsule) {
  const Pending* pending = PyCapsule_GetPointer(capsule, kPendingName);
  return pending == NULL ? NULL : PyLong_FromVoidPtr(pending->work);
}

static PyObject* close_pending(PyObject* Py_UNUSED(module), PyObject* capsule) {
  Pending* pending = PyCapsule_GetPointer(capsule, kPendingName);
  if (pending == NULL) return NULL;
  free_work(pending->work, take_loans(pending));
  Py_RETURN_NONE;
}

/* (pending, timeout, running_out_is_an_error) -> whether the work has ended */
static PyObject* wait_pending(PyObject* Py_UNUSED(module), PyObject* const* args,
                              Py_ssize_t Py_UNUSED(count)) {
  Pending* pending = PyCapsule_GetPointer(args[0], kPendingName);
  const int64_t timeout_ms = pending == NULL ? -1 : to_milliseconds(args[1]);
  if (timeout_ms < 0) return NULL;
  int32_t completed = 1;
  PyObject* outer = enter_library();
  PyThreadState* state = PyEval_SaveThread();
  DdpError* error = args[2] == Py_True ? Work_wait(pending->work, timeout_ms)
                                       : Work_wait_for(pending->work, timeout_ms, &completed);
  PyEval_RestoreThread(state);
  leave_library(outer, error);

  if (error != NULL) {
    completed = 0;
    Error_Free(Work_is_completed(pending->work, &completed));
  }
  /* A bytearray cannot be resized while it is lent. */
  if (completed) end_loans(take_loans(pending));
  return error != NULL ? raise_error(error) : PyBool_FromLong(completed);
}

PyMethodDef pending_methods[] = {
    {"address_of", address_of, METH_O, NULL},
    {"close", close_pending, METH_O, NULL},
    {"wait", (PyCFunction)(void (*)(void))wait_pending, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
