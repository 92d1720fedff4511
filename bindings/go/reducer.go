package ddpffi

import (
	"context"
	"runtime"
	"sync/atomic"
	"unsafe"

	"ddpffi/raw"
)

// Parameter is a part of a model. Its gradient has the dtype and shape of its value.
type Parameter struct {
	Name            string
	Value, Gradient Tensor
}

// Divergence says what a sync does if the ranks' parameters differ.
type Divergence int32

// The default is DivergenceRaise, except under [HookNoop].
const (
	DivergenceWarn   Divergence = raw.DDP_DIVERGENCE_WARN
	DivergenceRaise  Divergence = raw.DDP_DIVERGENCE_RAISE
	DivergenceIgnore Divergence = raw.DDP_DIVERGENCE_IGNORE
)

// ReducerOptions may be nil, and a zero field means its default.
type ReducerOptions struct {
	Buffers             []Named // Tensors with no gradient, which each sync copies from rank 0.
	Hook                Hook    // How gradients are reduced. The default is their mean.
	BucketCapBytes      int     // The default is 25 MiB.
	SkipBufferBroadcast bool    // Leaves buffers alone after Attach.
	SkipInitBroadcast   bool    // Trusts that all ranks start with the same values.
	OnDivergence        Divergence
}

// Reducer averages the gradients of a model across a group. It reads and writes the model's slices
// only during its calls. Several goroutines may call MarkReady at once, but no other method.
type Reducer struct {
	handle              raw.DdpReducer // 0 before Attach.
	memory              arguments
	parameters, buffers []raw.DdpNamedTensor
	gradients           []raw.DdpTensor
	options             raw.DdpReducerOptions
	hook                Hook
	state               *hookState
	isClosed            atomic.Bool
}

// NewReducer sends nothing. Call [Reducer.Attach] next.
func NewReducer(parameters []Parameter, options *ReducerOptions) (*Reducer, error) {
	if options == nil {
		options = &ReducerOptions{}
	}
	r := &Reducer{memory: arguments{outlivesCall: true}, hook: options.Hook, state: &hookState{}}
	for _, p := range parameters {
		r.parameters = append(r.parameters, r.memory.named([]Named{{p.Name, p.Value}})...)
		r.gradients = append(r.gradients, r.memory.describe(p.Gradient))
	}
	r.buffers = r.memory.named(options.Buffers)
	if r.memory.err != nil {
		r.memory.release()
		return nil, r.memory.err
	}
	r.options = raw.DdpReducerOptions{
		StructSize:          int64(unsafe.Sizeof(r.options)),
		BucketCapBytes:      int64(options.BucketCapBytes),
		SkipBufferBroadcast: flag(options.SkipBufferBroadcast),
		SkipInitBroadcast:   flag(options.SkipInitBroadcast),
		OnDivergence:        int32(options.OnDivergence),
	}
	// Close does not release the memory, since another goroutine may still be in a call.
	runtime.SetFinalizer(r, func(r *Reducer) {
		raw.Error_Free(raw.DDP_Free(r.handle))
		r.memory.release()
	})
	return r, nil
}

// Attach is a collective that compares the ranks' models, gives all of them rank 0's values, and
// makes later syncs use this group. It does nothing if they already do, so an elastic job can call
// it in every step.
func (r *Reducer) Attach(ctx context.Context, group *Group) error {
	defer runtime.KeepAlive(r)
	if r.isClosed.Load() {
		return newError(ErrClosed, "the reducer is closed")
	}
	if r.state.group != nil && r.state.group.handle == group.handle {
		return nil
	}
	err := group.block(ctx, new(call), func() raw.DdpError {
		if r.handle == 0 {
			return r.create(group)
		}
		return raw.DDP_set_group(r.handle, group.handle)
	})
	if err == nil {
		r.state.group = group
	}
	return err
}

func (r *Reducer) create(group *Group) raw.DdpError {
	handle, options := new(raw.DdpReducer), r.options
	failure := raw.DDP_New(group.handle, first(r.parameters), count(r.parameters),
		first(r.buffers), count(r.buffers), &options, handle)
	if failure != 0 {
		return failure
	}
	for i := 0; i < len(r.gradients) && failure == 0; i++ {
		failure = raw.DDP_set_gradient(*handle, (*byte)(pointerAt(&r.parameters[i].Name)), &r.gradients[i])
	}
	if failure == 0 && r.hook != nil {
		failure = r.hook.register(*handle, r.state)
	}
	if failure != 0 {
		raw.Error_Free(raw.PG_refuse(group.handle, cString(raw.Error_message(failure))))
		raw.Error_Free(raw.DDP_Free(*handle))
		return failure
	}
	r.handle = *handle
	return 0
}

// Close lets go of the group. The model stays usable.
func (r *Reducer) Close() error {
	defer runtime.KeepAlive(r)
	if r.isClosed.Swap(true) {
		return newError(ErrClosed, "the reducer is closed")
	}
	if r.handle == 0 {
		return nil
	}
	return check(raw.DDP_Free(r.handle))
}

func (r *Reducer) call(function func() raw.DdpError) error {
	defer runtime.KeepAlive(r)
	if r.handle == 0 {
		return newError(ErrInvalidArgument, "the reducer has no group: call Attach first")
	}
	return check(function())
}

func (r *Reducer) onName(name string, function func(*byte) raw.DdpError) error {
	var a arguments
	text := a.text(name)
	if a.err != nil {
		return a.err
	}
	return r.call(func() raw.DdpError { return function(text) })
}

// communicate makes a call that may run the hook.
func (r *Reducer) communicate(ctx context.Context, function func() raw.DdpError) error {
	defer runtime.KeepAlive(r)
	if err := r.call(func() raw.DdpError { return 0 }); err != nil {
		return err
	}
	r.state.ctx, r.state.outcome = ctx, outcome{}
	return r.state.resume(r.state.group.block(ctx, new(call), function))
}

// MarkReady says that these gradients are finished, so that sending them may start.
func (r *Reducer) MarkReady(names ...string) error {
	for _, name := range names {
		if err := r.onName(name, func(text *byte) raw.DdpError { return raw.DDP_mark_ready(r.handle, text) }); err != nil {
			return err
		}
	}
	return nil
}

// Sync replaces each gradient by its mean over the ranks. One that is not marked counts as zeros,
// and is left alone if no rank has marked it.
func (r *Reducer) Sync(ctx context.Context) error {
	return r.communicate(ctx, func() raw.DdpError { return raw.DDP_sync(r.handle) })
}

// HasGradient reports whether the gradient is marked, or the last sync wrote to it.
func (r *Reducer) HasGradient(name string) (bool, error) {
	has := new(int32)
	err := r.onName(name, func(text *byte) raw.DdpError { return raw.DDP_has_gradient(r.handle, text, has) })
	return *has != 0, err
}

// SetSyncEnabled with false makes marks send nothing, as suits gradients that will be added to.
func (r *Reducer) SetSyncEnabled(enabled bool) error {
	return r.call(func() raw.DdpError { return raw.DDP_set_sync_enabled(r.handle, flag(enabled)) })
}

// SetWeight makes later syncs compute a weighted mean, in which this rank has this weight.
func (r *Reducer) SetWeight(weight float64) error {
	return r.call(func() raw.DdpError { return raw.DDP_set_weight(r.handle, weight) })
}

// Join is called by every rank when it runs out of input. It adds zeros to the others' syncs, which
// divide by all ranks, or with divideByActive by those still training. Then all take the parameters
// of the last rank to join. It returns that rank, or -1 if all had synced equally often.
func (r *Reducer) Join(ctx context.Context, divideByActive bool) (int, error) {
	last := new(int64)
	err := r.communicate(ctx, func() raw.DdpError {
		if failure := raw.DDP_join(r.handle, flag(divideByActive)); failure != 0 {
			return failure
		}
		return raw.DDP_last_to_join(r.handle, last)
	})
	return int(*last), err
}
