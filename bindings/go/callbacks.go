package ddpffi

/*
#include <stdint.h>

void ddpffiGoRelease(uintptr_t data);
uintptr_t ddpffiGoHook(uintptr_t data, uintptr_t bucket, uintptr_t pending);
uintptr_t ddpffiGoJobFunction(uintptr_t data, void* result);
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"runtime/cgo"
	"unsafe"

	"ddpffi/raw"
)

var (
	releaseCallback = uintptr(C.ddpffiGoRelease)
	hookCallback    = uintptr(C.ddpffiGoHook)
	jobCallback     = uintptr(C.ddpffiGoJobFunction)
)

//export ddpffiGoIsCancelled
func ddpffiGoIsCancelled(ctx unsafe.Pointer) C.int32_t {
	return C.int32_t(flag((*(*context.Context)(ctx)).Err() != nil))
}

// ddpffiGoRelease deletes the handle, and first runs its value if that is a function.
//
//export ddpffiGoRelease
func ddpffiGoRelease(data C.uintptr_t) {
	defer cgo.Handle(data).Delete()
	if release, ok := cgo.Handle(data).Value().(func()); ok {
		release()
	}
}

//export ddpffiGoHook
func ddpffiGoHook(data, bucket, _ C.uintptr_t) C.uintptr_t {
	return C.uintptr_t(cgo.Handle(data).Value().(*hookState).run(raw.DdpGradBucket(bucket)))
}

//export ddpffiGoJobFunction
func ddpffiGoJobFunction(data C.uintptr_t, result unsafe.Pointer) C.uintptr_t {
	function := cgo.Handle(data).Value().(func(*raw.DdpSlice) raw.DdpError)
	return C.uintptr_t(function((*raw.DdpSlice)(result)))
}

// An outcome carries the error or panic of the program's function past the library's frames.
type outcome struct {
	err      error
	panicked bool
	value    any
}

func (o *outcome) run(function func() error) (failure raw.DdpError) {
	o.panicked = true
	defer func() {
		if o.panicked {
			o.value = recover()
			o.err = fmt.Errorf("panic: %v", o.value)
		}
		failure = toLibrary(o.err)
	}()
	o.err = function()
	o.panicked = false
	return
}

// resume goes on panicking, or returns the function's own error in place of the library's copy.
func (o *outcome) resume(err error) error {
	if o.panicked {
		panic(o.value)
	}
	own := &Error{Code: ErrCallback}
	if errors.As(o.err, &own); o.err != nil && errors.Is(err, own.Code) {
		return o.err
	}
	return err
}
