/* What the C files of the extension share. It holds two modules: cffi's, which is the C ABI as it
 * is, and `_calls`, for what would take longer in Python than a small collective does. */
#ifndef DDPFFI_GLUE_H
#define DDPFFI_GLUE_H

#include <Python.h>
#include <stdbool.h>

#include "ddpffi.h"

/* ---- _glue.c: exceptions that Python code raises underneath the library ---------------------- */

/* A call into the library goes between these two, and gives the first's result to the second. */
PyObject* enter_library(void);
void leave_library(PyObject* outer, const DdpError* error);
/* The exception that caused an error, or None. `error` is NULL if it has no handle. */
PyObject* take_cause(const DdpError* error, int32_t code);

/* ---- _calls.c -------------------------------------------------------------------------------- */

/* Each Python module gives its own to connect(), by name. */
extern struct Hooks {
  PyObject* tensor_type;
  PyObject* reduce_op_type;
  PyObject* timedelta_type;
  PyObject* unsupported_error;
  PyObject* export_dlpack;   /* (producer) -> capsule */
  PyObject* to_int64;        /* (value, name) -> int */
  PyObject* to_milliseconds; /* (timeout) -> int */
  PyObject* to_reduce_op;    /* (op) -> (number, factor) */
  PyObject* refuse;          /* (group, exception[, sending, peer, tag]) */
  PyObject* raise_error;     /* (address of a DdpError) */
  PyObject* new_work;        /* (pending call, outputs, group) -> Work */
} hooks;

/* Raises and frees an error. Returns NULL. */
PyObject* raise_error(DdpError* error);
void raise_wrong_type(const char* expected, PyObject* value);
/* -1 with an exception set. */
int64_t to_milliseconds(PyObject* timeout);

/* ---- _tensors.c ------------------------------------------------------------------------------ */

/* A list of what must stay alive while descriptors are in use. NULL is the empty one. */
typedef struct Loan Loan;

/* These return NULL or false with an exception set. */
/* Memory that lasts as long as the list, as does `held`, which may be NULL. */
void* borrow_space(Loan** loans, size_t size, PyObject* held);
bool describe_tensor(PyObject* value, DdpTensor* descriptor, Loan** loans);
/* Whether any of it is memory that the library does not keep alive by itself. */
bool lends_memory(const Loan* loans);
/* Marks the newest loan as such. */
void count_as_memory(Loan* loans);
void end_loans(Loan* loans);

/* ---- _work.c --------------------------------------------------------------------------------- */

/* An object that owns both, even if it fails. The work may be NULL. */
PyObject* new_pending(DdpWork* work, Loan* loans);
extern PyMethodDef pending_methods[];

#endif
