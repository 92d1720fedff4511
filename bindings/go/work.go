package ddpffi

import (
	"context"
	"runtime"
	"runtime/cgo"
	"sync"

	"ddpffi/raw"
)

// Work is a call that has been started. Leave its tensors alone until it has ended. Work that is
// dropped goes on, and if it fails, a later call on the group or its Close returns the error.
type Work struct {
	group  *Group // Keeps the group from its finalizer.
	handle raw.DdpWork
	call   *call

	mutex    sync.Mutex
	hasEnded bool
	err      error
	source   int
}

func newWork(group *Group, c *call) *Work {
	work := &Work{group: group, handle: *c.work, call: c, source: -1}
	runtime.SetFinalizer(work, func(w *Work) {
		release := uintptr(cgo.NewHandle(w.call.release))
		raw.Error_Free(raw.Work_FreeAndRelease(w.handle, release, releaseCallback))
	})
	return work
}

// Wait returns the call's error once it has ended. If the context ends first, the work stays pending.
func (w *Work) Wait(ctx context.Context) error {
	err := interruptible(ctx, func() raw.DdpError { return raw.Work_wait(w.handle, 0) })
	if hasEnded, outcome := w.Poll(); hasEnded {
		return outcome
	}
	return err
}

// Poll reports whether the call has ended, and its error if it has. It does not block.
func (w *Work) Poll() (hasEnded bool, err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.hasEnded {
		return true, w.err
	}
	if ended, _ := truth(func(ended *int32) raw.DdpError { return raw.Work_is_completed(w.handle, ended) }); !ended {
		return false, nil
	}
	w.hasEnded, w.err = true, check(raw.Work_wait(w.handle, 0))
	if w.call.isRecv && w.err == nil {
		w.source, w.err = number(func(rank *int64) raw.DdpError { return raw.Work_source_rank(w.handle, rank) })
	}
	runtime.SetFinalizer(w, nil)
	raw.Error_Free(raw.Work_Free(w.handle))
	w.call.release()
	return true, w.err
}

// Source returns the sender, once Wait or Poll has seen a receive succeed. Otherwise it is -1.
func (w *Work) Source() int {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.source
}
