package ddpffi

import (
	"context"
	"runtime/cgo"
	"unsafe"

	"ddpffi/raw"
)

// Hook is a [BuiltinHook] or a [HookFunc]. All ranks choose alike.
type Hook interface {
	register(raw.DdpReducer, *hookState) raw.DdpError
}

// BuiltinHook is a way of reducing gradients that the library has built in.
type BuiltinHook int32

func (h BuiltinHook) register(reducer raw.DdpReducer, _ *hookState) raw.DdpError {
	return raw.DDP_register_builtin_comm_hook(reducer, int32(h))
}

// HookFunc reduces one bucket. It runs inside Sync or Join, with their context and the reducer's
// group. What the bucket holds afterwards becomes the gradients.
type HookFunc func(ctx context.Context, group *Group, bucket *Bucket) error

func (h HookFunc) register(reducer raw.DdpReducer, state *hookState) raw.DdpError {
	state.function = h
	handle := cgo.NewHandle(state)
	failure := raw.DDP_register_comm_hook(reducer, hookCallback, uintptr(handle), releaseCallback)
	if failure != 0 {
		handle.Delete()
	}
	return failure
}

// hookState is apart from the reducer, so that the library's reference does not keep that alive.
type hookState struct {
	outcome
	function HookFunc
	group    *Group
	ctx      context.Context
}

func (s *hookState) run(handle raw.DdpGradBucket) raw.DdpError {
	return s.outcome.run(func() error {
		bucket, err := readBucket(handle)
		if err != nil {
			return err
		}
		defer bucket.Buffer.loan.end()
		return s.function(s.ctx, s.group, bucket)
	})
}

// Bucket holds some of this rank's gradients, undivided. Its tensors are the library's memory: they
// work in blocking calls and in [Copy], until the hook returns.
type Bucket struct {
	Index     int // The same in every step.
	IsLast    bool
	Buffer    Tensor  // All the gradients, end to end.
	Gradients []Named // The buffer's parts.
}

func lentTensor(view *raw.DdpTensorView, l *loan) Tensor {
	memory := &view.Memory
	tensor := Tensor{data: pointerAt(&memory.Data), dtype: memory.Dtype, length: 1, loan: l}
	for _, extent := range unsafe.Slice((*int64)(pointerAt(&memory.Shape)), memory.Ndim) {
		tensor.shape, tensor.length = append(tensor.shape, extent), tensor.length*int(extent)
	}
	return tensor
}

func readBucket(handle raw.DdpGradBucket) (*Bucket, error) {
	var a arguments
	index, isLast, parts := new(int64), new(int32), new(int64)
	view, name, l := new(raw.DdpTensorView), new(*byte), new(loan)
	a.fail(check(raw.GradBucket_index(handle, index)))
	a.fail(check(raw.GradBucket_is_last(handle, isLast)))
	a.fail(check(raw.GradBucket_parameter_count(handle, parts)))
	a.fail(check(raw.GradBucket_buffer(handle, view)))
	bucket := &Bucket{Index: int(*index), IsLast: *isLast != 0, Buffer: lentTensor(view, l)}
	for i := int64(0); i < *parts; i++ {
		a.fail(check(raw.GradBucket_parameter(handle, i, name, view)))
		a.fail(check(raw.GradBucket_gradient(handle, i, view)))
		bucket.Gradients = append(bucket.Gradients, Named{goString(*name), lentTensor(view, l)})
	}
	return bucket, a.err
}

// Copy copies between tensors of one dtype and length. It is how a hook reads and writes a bucket,
// since a slice of the library's memory could outlive that memory.
func Copy(destination, source Tensor) error {
	var a arguments
	defer a.release()
	if a.tensors(destination, source); a.err != nil {
		return a.err
	}
	if destination.dtype != source.dtype || destination.length != source.length {
		return newError(ErrInvalidArgument, "Copy needs tensors of one dtype and length")
	}
	size := source.length * int(source.dtype>>8&0xff) / 8
	copy(unsafe.Slice((*byte)(destination.data), size), unsafe.Slice((*byte)(source.data), size))
	return nil
}
