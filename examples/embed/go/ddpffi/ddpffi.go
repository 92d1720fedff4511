// Package ddpffi runs collectives on Go slices. A blocked call holds up only its own goroutine.
package ddpffi

/*
#cgo LDFLAGS: -lddpffi
#include <ddpffi.h>
#include <stdlib.h>

// cgo forbids passing Go memory that holds a Go pointer, as a descriptor made in Go would. So the
// slice's address crosses by itself, and the descriptor is made here, on the C stack.
static DdpError* allreduce_floats(DdpGroup* group, float* values, int64_t count, int32_t op) {
  DdpTensor tensor = {.data = values, .dtype = DDP_FLOAT32, .ndim = 1, .shape = &count};
  return PG_allreduce(group, &tensor, 1, op, NULL, NULL);
}

static DdpError* broadcast_floats(DdpGroup* group, float* values, int64_t count, int64_t root) {
  DdpTensor tensor = {.data = values, .dtype = DDP_FLOAT32, .ndim = 1, .shape = &count};
  return PG_broadcast(group, &tensor, 1, root, NULL, NULL);
}
*/
import "C"

import (
	"fmt"
	"runtime"
	"unsafe"
)

// Error is a failure that the library reported.
type Error struct {
	Code    int // A DdpErrorCode.
	Message string
	Ranks   []int // The ranks at fault.
}

func (e *Error) Error() string { return fmt.Sprintf("ddpffi error %d: %s", e.Code, e.Message) }

func check(handle *C.DdpError) error {
	if handle == nil {
		return nil
	}
	defer C.Error_Free(handle)
	err := &Error{Code: int(C.Error_code(handle)), Message: C.GoString(C.Error_message(handle))}
	for i := C.int64_t(0); i < C.Error_rank_count(handle); i++ {
		err.Ranks = append(err.Ranks, int(C.Error_rank(handle, i)))
	}
	return err
}

// Op says how the ranks' values are combined.
type Op int32

// The commonest ops.
const (
	Sum Op = C.DDP_SUM
	Avg Op = C.DDP_AVG
)

// Store is where ranks find each other.
type Store struct{ handle *C.DdpStore }

// NewHashStore returns a store for ranks that are goroutines of this process.
func NewHashStore() (*Store, error) {
	store := &Store{}
	if err := check(C.Store_NewHash(nil, &store.handle)); err != nil {
		return nil, err
	}
	runtime.SetFinalizer(store, (*Store).Close)
	return store, nil
}

// Close frees the store. Groups that formed through it go on working.
func (s *Store) Close() error {
	runtime.SetFinalizer(s, nil)
	return check(C.Store_Free(s.handle))
}

// Group is one rank's end of a process group.
type Group struct {
	Rank, Size int
	Backend    string
	handle     *C.DdpGroup
}

// NewGroup blocks until all ranks have called it with the same store.
func NewGroup(store *Store, rank, size int, backend string) (*Group, error) {
	defer runtime.KeepAlive(store)
	return join(backend, func(options *C.DdpGroupOptions, group **C.DdpGroup) *C.DdpError {
		return C.PG_New(store.handle, C.int64_t(rank), C.int64_t(size), options, group)
	})
}

// GroupFromEnv joins the job that a launcher started this process in.
func GroupFromEnv(backend string) (*Group, error) {
	return join(backend, func(options *C.DdpGroupOptions, group **C.DdpGroup) *C.DdpError {
		return C.PG_NewFromEnv(options, group)
	})
}

func join(backend string, form func(*C.DdpGroupOptions, **C.DdpGroup) *C.DdpError) (*Group, error) {
	options := C.DdpGroupOptions{struct_size: C.sizeof_DdpGroupOptions, backend: C.CString(backend)}
	defer C.free(unsafe.Pointer(options.backend))
	var handle *C.DdpGroup
	if err := check(form(&options, &handle)); err != nil {
		return nil, err
	}
	var rank, size C.int64_t
	var chosen *C.char
	// These cannot fail on a live handle.
	C.Error_Free(C.PG_rank(handle, &rank))
	C.Error_Free(C.PG_size(handle, &size))
	C.Error_Free(C.PG_backend(handle, &chosen))
	group := &Group{int(rank), int(size), C.GoString(chosen), handle}
	runtime.SetFinalizer(group, func(g *Group) { C.Error_Free(C.PG_FreeInFinalizer(g.handle)) })
	return group, nil
}

// Close leaves the group. Later calls return an error.
func (g *Group) Close() error {
	runtime.SetFinalizer(g, nil)
	return check(C.PG_Free(g.handle))
}

// AllReduce combines the values with those of the other ranks, in place.
func (g *Group) AllReduce(values []float32, op Op) error {
	defer runtime.KeepAlive(g)
	return check(C.allreduce_floats(g.handle, first(values), C.int64_t(len(values)), C.int32_t(op)))
}

// Broadcast replaces the values with the root's.
func (g *Group) Broadcast(values []float32, root int) error {
	defer runtime.KeepAlive(g)
	count := C.int64_t(len(values))
	return check(C.broadcast_floats(g.handle, first(values), count, C.int64_t(root)))
}

func first(values []float32) *C.float {
	if len(values) == 0 {
		return nil
	}
	return (*C.float)(&values[0])
}
