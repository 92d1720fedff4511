package ddpffi

import (
	"math/bits"
	"reflect"
	"sync"
	"unsafe"

	"ddpffi/raw"
)

// Float16 holds the bits of an IEEE half-precision number.
type Float16 uint16

// BFloat16 holds the upper 16 bits of a float32.
type BFloat16 uint16

// Element is what a [Tensor] can hold.
type Element interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~int | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uint |
		~float32 | ~float64 | ~complex64 | ~complex128 | ~bool
}

var dtypes = [...]int32{
	reflect.Int8: raw.DDP_INT8, reflect.Uint8: raw.DDP_UINT8,
	reflect.Int16: raw.DDP_INT16, reflect.Uint16: raw.DDP_UINT16,
	reflect.Int32: raw.DDP_INT32, reflect.Uint32: raw.DDP_UINT32,
	reflect.Int64: raw.DDP_INT64, reflect.Uint64: raw.DDP_UINT64,
	reflect.Int: raw.DDP_INT64, reflect.Uint: raw.DDP_UINT64,
	reflect.Float32: raw.DDP_FLOAT32, reflect.Float64: raw.DDP_FLOAT64,
	reflect.Complex64: raw.DDP_COMPLEX64, reflect.Complex128: raw.DDP_COMPLEX128,
	reflect.Bool: raw.DDP_BOOL,
}

func dtypeOf[T Element]() int32 {
	switch pointer := any((*T)(nil)).(type) {
	case *Float16:
		return raw.DDP_FLOAT16
	case *BFloat16:
		return raw.DDP_BFLOAT16
	default:
		return dtypes[reflect.TypeOf(pointer).Elem().Kind()]
	}
}

// Tensor is a slice with a shape, as an argument of a call. It shares the slice's memory.
type Tensor struct {
	data   unsafe.Pointer
	dtype  int32
	length int
	shape  []int64
	loan   *loan // Set if the memory is the library's.
}

// Of returns the values as a tensor, with no copy. The shape is row-major, and defaults to one
// dimension. A call refuses a tensor whose shape does not fit its length.
func Of[T Element](values []T, shape ...int) Tensor {
	extents := []int64{count(values)}
	if len(shape) > 0 {
		extents = toInt64s(shape)
	}
	return Tensor{data: unsafe.Pointer(first(values)), dtype: dtypeOf[T](), length: len(values), shape: extents}
}

// Len returns the number of elements.
func (t Tensor) Len() int { return t.length }

func (t Tensor) fitsShape() bool {
	elements, overflows := uint64(1), false
	for _, extent := range t.shape {
		high, low := bits.Mul64(elements, uint64(extent))
		elements, overflows = low, overflows || high != 0 || extent < 0
	}
	return !overflows && elements == uint64(t.length)
}

// Named is a tensor with its name in a model or in a job's state.
type Named struct {
	Name   string
	Tensor Tensor
}

// A loan is the time for which the library lends memory. Its end waits for the calls that use it.
type loan struct {
	users sync.RWMutex
}

func (l *loan) end() { l.users.Lock() }

func (l *loan) use() error {
	if !l.users.TryRLock() {
		return newError(ErrClosed, "a bucket cannot be used after its hook has returned")
	}
	return nil
}
