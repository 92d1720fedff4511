package ddpffi

import (
	"strings"
	"unsafe"

	"ddpffi/raw"
)

// arguments converts the arguments of a call, and keeps their memory in place until release.
type arguments struct {
	pinner       pinner
	loans        []*loan
	outlivesCall bool  // The library uses the memory after the call has returned.
	err          error // Why some argument could not be converted. The call must then not be made.
}

func (a *arguments) release() {
	a.pinner.Unpin()
	for _, l := range a.loans {
		l.users.RUnlock()
	}
	a.loans = nil
}

func (a *arguments) fail(err error) {
	if a.err == nil {
		a.err = err
	}
}

func (a *arguments) address(pointer unsafe.Pointer) uintptr {
	if pointer != nil {
		a.pinner.Pin(pointer)
	}
	return uintptr(pointer)
}

func (a *arguments) text(value string) *byte {
	if strings.IndexByte(value, 0) >= 0 {
		a.fail(newError(ErrInvalidArgument, "%q contains a NUL character", value))
	}
	return cString(value)
}

func (a *arguments) textAddress(value string) uintptr {
	return a.address(unsafe.Pointer(a.text(value)))
}

// optionalText gives NULL for the empty string.
func (a *arguments) optionalText(value string) uintptr {
	if value == "" {
		return 0
	}
	return a.textAddress(value)
}

func (a *arguments) texts(values []string) *uintptr {
	addresses := make([]uintptr, len(values))
	for i, value := range values {
		addresses[i] = a.textAddress(value)
	}
	return first(addresses)
}

func (a *arguments) slices(values ...[]byte) *raw.DdpSlice {
	slices := make([]raw.DdpSlice, len(values))
	for i, value := range values {
		slices[i] = raw.DdpSlice{Data: a.address(unsafe.Pointer(first(value))), Size: count(value)}
	}
	return first(slices)
}

func (a *arguments) describe(t Tensor) raw.DdpTensor {
	switch {
	case t.dtype == 0:
		a.fail(newError(ErrInvalidArgument, "a Tensor must come from ddpffi.Of"))
	case !t.fitsShape():
		a.fail(newError(ErrInvalidArgument, "%d elements cannot have the shape %v", t.length, t.shape))
	case t.loan != nil && a.outlivesCall:
		a.fail(newError(ErrInvalidArgument, "a bucket's tensor can be used only in blocking calls"))
	case t.loan != nil:
		if err := t.loan.use(); err != nil {
			a.fail(err)
		} else {
			a.loans = append(a.loans, t.loan)
		}
	}
	return raw.DdpTensor{
		Data:  a.address(t.data),
		Dtype: t.dtype,
		Ndim:  int32(len(t.shape)),
		Shape: a.address(unsafe.Pointer(first(t.shape))),
	}
}

func (a *arguments) tensors(tensors ...Tensor) *raw.DdpTensor {
	descriptors := make([]raw.DdpTensor, len(tensors))
	for i, t := range tensors {
		descriptors[i] = a.describe(t)
	}
	return first(descriptors)
}

func (a *arguments) named(tensors []Named) []raw.DdpNamedTensor {
	descriptors := make([]raw.DdpNamedTensor, len(tensors))
	for i, each := range tensors {
		descriptors[i] = raw.DdpNamedTensor{Name: a.textAddress(each.Name), Tensor: a.describe(each.Tensor)}
	}
	return descriptors
}

// pointerAt reads a pointer to the library's memory from a struct's field.
func pointerAt(field *uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(field)) }

// takeBytes copies the library's bytes, and frees them.
func takeBytes(handle raw.DdpBytes) []byte {
	var view raw.DdpSlice
	raw.Error_Free(raw.Bytes_view(handle, &view))
	value := append([]byte{}, unsafe.Slice((*byte)(pointerAt(&view.Data)), view.Size)...)
	raw.Error_Free(raw.Bytes_Free(handle))
	return value
}

// takeAll does that for the results of a call, unless the call has failed.
func takeAll(handles []raw.DdpBytes, err error) ([][]byte, error) {
	if err != nil {
		return nil, err
	}
	var values [][]byte
	for _, handle := range handles {
		values = append(values, takeBytes(handle))
	}
	return values, nil
}

func takeOne(handle raw.DdpBytes, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return takeBytes(handle), nil
}
