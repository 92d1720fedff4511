package ddpffi

/*
#include <ddpffi.h>
#include <stdlib.h>
*/
import "C"

import (
	"runtime"
	"unsafe"
)

// Parameter is a named array of floats, and its gradient. A reducer holds on to both between calls,
// which cgo forbids for Go's own memory, so they come from C's allocator.
type Parameter struct {
	Value, Gradient []float32
	name            *C.char
	count           *C.int64_t
}

// NewParameter returns a parameter of zeros. Free it after its reducer has been closed.
func NewParameter(name string, count int) *Parameter {
	floats := unsafe.Slice((*float32)(C.calloc(C.size_t(2*count), C.sizeof_float)), 2*count)
	p := &Parameter{floats[:count], floats[count:], C.CString(name), (*C.int64_t)(C.malloc(8))}
	*p.count = C.int64_t(count)
	return p
}

// Free releases the parameter's memory.
func (p *Parameter) Free() {
	C.free(unsafe.Pointer(first(p.Value)))
	C.free(unsafe.Pointer(p.name))
	C.free(unsafe.Pointer(p.count))
	*p = Parameter{}
}

func (p *Parameter) describe(values []float32) C.DdpTensor {
	data := unsafe.Pointer(first(values))
	return C.DdpTensor{data: data, dtype: C.DDP_FLOAT32, ndim: 1, shape: p.count}
}

// Reducer averages the gradients of a model's parameters across a group.
type Reducer struct{ handle *C.DdpReducer }

// NewReducer is called by every rank, with at least one parameter. All get rank 0's values.
func NewReducer(group *Group, parameters []*Parameter) (*Reducer, error) {
	defer runtime.KeepAlive(group)
	named := make([]C.DdpNamedTensor, len(parameters))
	for i, p := range parameters {
		named[i] = C.DdpNamedTensor{name: p.name, tensor: p.describe(p.Value)}
	}
	r := &Reducer{}
	count := C.int64_t(len(named))
	if err := check(C.DDP_New(group.handle, &named[0], count, nil, 0, nil, &r.handle)); err != nil {
		return nil, err
	}
	for _, p := range parameters {
		gradient := p.describe(p.Gradient)
		if err := check(C.DDP_set_gradient(r.handle, p.name, &gradient)); err != nil {
			r.Close()
			return nil, err
		}
	}
	return r, nil
}

// MarkReady says that these parameters' gradients are finished.
func (r *Reducer) MarkReady(parameters ...*Parameter) error {
	for _, p := range parameters {
		if err := check(C.DDP_mark_ready(r.handle, p.name)); err != nil {
			return err
		}
	}
	return nil
}

// Sync replaces each gradient by its mean over the ranks.
func (r *Reducer) Sync() error { return check(C.DDP_sync(r.handle)) }

// Close lets go of the parameters and the group.
func (r *Reducer) Close() error { return check(C.DDP_Free(r.handle)) }
