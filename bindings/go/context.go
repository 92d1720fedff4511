package ddpffi

/*
#include <stdint.h>

int32_t ddpffiGoIsCancelled(void* context);

// The address of the context of the call that this thread is in, or 0.
static __thread uintptr_t current_context;

static uintptr_t swap_context(uintptr_t context) {
  const uintptr_t outer = current_context;
  current_context = context;
  return outer;
}

static int32_t is_cancelled(void* unused) {
  return current_context != 0 && ddpffiGoIsCancelled((void*)current_context);
}

static uintptr_t interrupt_check(void) { return (uintptr_t)is_cancelled; }
*/
import "C"

import (
	"context"
	"runtime"
	"unsafe"

	"ddpffi/raw"
)

func init() {
	raw.Error_Free(raw.Ddpffi_set_interrupt_check(uintptr(C.interrupt_check()), 0, 0))
}

// interruptible makes a call, whose waits end when the context does.
func interruptible(ctx context.Context, call func() raw.DdpError) error {
	if ctx.Done() == nil {
		return check(call())
	}
	// The library polls on the thread that waits, so that thread is how it finds the context. A
	// pinned address costs far less than a cgo.Handle.
	wait := &struct {
		ctx    context.Context
		pinner pinner
	}{ctx: ctx}
	wait.pinner.Pin(unsafe.Pointer(wait))
	defer wait.pinner.Unpin()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	outer := C.swap_context(C.uintptr_t(uintptr(unsafe.Pointer(&wait.ctx))))
	defer C.swap_context(outer)
	err := check(call())
	if failure, ok := err.(*Error); ok && failure.Code == ErrInterrupted {
		failure.cause = ctx.Err()
	}
	return err
}

// cancelled returns the error for a call whose context has ended before it, or nil.
func cancelled(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return &Error{Code: ErrInterrupted, Message: "interrupted", cause: err}
	}
	return nil
}

// await makes a call that may wait, unless its arguments are invalid or the context has ended, and
// returns what its last parameter receives.
func await[T any](ctx context.Context, a *arguments, call func(*T) raw.DdpError) (T, error) {
	var value T
	a.fail(cancelled(ctx))
	if a.err != nil {
		return value, a.err
	}
	err := interruptible(ctx, func() raw.DdpError { return call(&value) })
	return value, err
}
