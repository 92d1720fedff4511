/* What the C files of the extension share. The extension holds two modules. cffi's module exposes
 * the C ABI as it is. `_calls` makes the calls on tensors and on stores, because converting their
 * arguments in Python would take longer than a small call does. */
#ifndef DDPFFI_GLUE_H
#define DDPFFI_GLUE_H

#include <Python.h>
#include <stdbool.h>

#include "ddpffi.h"

/* ---- _glue.c: exceptions that Python code raises underneath the library ---------------------- */

/* Every call into the library goes between these two. `outer` is what enter_library returned. */
PyObject* enter_library(void);
void leave_library(PyObject* outer, const DdpError* error);
/* The exception that caused an error, or None. `error` is NULL if it has no handle. */
PyObject* take_cause(const DdpError* error, int32_t code);

/* ---- _calls.c -------------------------------------------------------------------------------- */

/* Python objects that the C code uses. The modules that own them pass them to connect(). */
extern struct Hooks {
  PyObject* tensor_type; /* NULL until the program imports torch. */
  PyObject* reduce_op_type;
  PyObject* timedelta_type;
  PyObject* work_type;
  PyObject* unsupported_error;
  PyObject* export_dlpack;     /* (producer) -> (capsule, whether it may share the memory) */
  PyObject* view_as_numbers;   /* (array) -> (view with a buffer, DdpDtype), or None */
  PyObject* to_int64;          /* (value, name) -> int */
  PyObject* to_text;           /* (value, name) -> bytes without a NUL */
  PyObject* lend_value;        /* (a store's value) -> (address, size, what keeps it alive) */
  PyObject* to_milliseconds;   /* (timeout) -> int */
  PyObject* to_reduce_op;      /* (op) -> (number, factor) */
  PyObject* refuse;            /* (group, exception[, sending, peer, tag]) */
  PyObject* raise_error;       /* (address of a DdpError) */
  PyObject* raise_store_error; /* The same, for a call on a store. */
} hooks;

/* Raises and frees an error. Returns NULL. */
PyObject* raise_error(DdpError* error);
PyObject* raise_through(PyObject* hook, DdpError* error);
void raise_wrong_type(const char* expected, PyObject* value);
/* Returns false and sets an exception if it fails. */
bool to_number(PyObject* value, const char* name, int64_t* number);
/* Returns -1 and sets an exception if it fails. */
int64_t to_milliseconds(PyObject* timeout);

/* ---- _tensors.c ------------------------------------------------------------------------------ */

/* A list of what must stay alive while descriptors are in use. NULL is the empty one. */
typedef struct Loan Loan;

/* These return NULL or false with an exception set. */
/* Allocates memory that lasts as long as the list, and keeps `held` (or NULL) alive as long. */
void* borrow_space(Loan** loans, size_t size, PyObject* held);
/* Copies a sequence to a tuple, which no other thread can change and which the list keeps alive.
 * Returns `item_size` bytes of space for each item. */
void* borrow_items(Loan** loans, PyObject* sequence, size_t item_size, PyObject** items);
bool describe_tensor(PyObject* value, DdpTensor* descriptor, Loan** loans);
/* Whether the list holds tensor memory that the library does not keep alive by itself. */
bool lends_memory(const Loan* loans);
void end_loans(Loan* loans);

/* ---- _store.c -------------------------------------------------------------------------------- */

extern PyMethodDef store_methods[];

/* ---- _work.c --------------------------------------------------------------------------------- */

/* Returns an object that owns `work` (or NULL) and `loans`. If it fails, it frees both. */
PyObject* new_pending(DdpWork* work, Loan* loans);
/* The same, inside a `Work`. */
PyObject* new_work(DdpWork* work, Loan* loans, PyObject* outputs, PyObject* group);
extern PyMethodDef pending_methods[];

#endif
