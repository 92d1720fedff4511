package ddpffi

// #include <stdlib.h>
import "C"

import (
	"context"
	"encoding/json"
	"runtime"
	"time"
	"unsafe"

	"ddpffi/raw"
)

// Group is one rank's end of a process group. Every rank makes the same collective calls in the
// same order, so goroutines that call independently need a group each.
type Group struct {
	handle     raw.DdpGroup
	rank, size int
	backend    string
	lostRanks  []int
	isJobs     bool
}

// GroupOptions may be nil, and a zero field means its default. A subgroup's are its parent's.
type GroupOptions struct {
	Backend   string        // "auto" (the default), "shm", "gloo" or "nccl".
	Timeout   time.Duration // For the rendezvous and for each call. The default is 30 minutes.
	SkipCheck bool          // Skips the comparison of calls across ranks, where that costs time.
	JoinStock bool          // Joins a job whose other ranks run stock torch.distributed with Gloo.
}

func (a *arguments) groupOptions(o *GroupOptions) *raw.DdpGroupOptions {
	if o == nil {
		return nil
	}
	return &raw.DdpGroupOptions{
		StructSize: int64(unsafe.Sizeof(raw.DdpGroupOptions{})),
		TimeoutMs:  milliseconds(o.Timeout),
		Backend:    a.optionalText(o.Backend),
		SkipCheck:  flag(o.SkipCheck),
		JoinStock:  flag(o.JoinStock),
	}
}

func goString(text *byte) string { return C.GoString((*C.char)(unsafe.Pointer(text))) }

func describeGroup(handle raw.DdpGroup) *Group {
	// These cannot fail on a live handle.
	rank, _ := number(func(rank *int64) raw.DdpError { return raw.PG_rank(handle, rank) })
	size, _ := number(func(size *int64) raw.DdpError { return raw.PG_size(handle, size) })
	backend, _ := result(func(name **byte) raw.DdpError { return raw.PG_backend(handle, name) })
	lost := new(*int64)
	losses, _ := result(func(losses *int64) raw.DdpError { return raw.PG_lost_ranks(handle, lost, losses) })
	lostRanks := toInts(unsafe.Slice(*lost, losses))
	return &Group{handle: handle, rank: rank, size: size, backend: goString(backend), lostRanks: lostRanks}
}

func newGroup(handle raw.DdpGroup, err error) (*Group, error) {
	if err != nil || handle == 0 {
		return nil, err
	}
	group := describeGroup(handle)
	runtime.SetFinalizer(group, func(g *Group) { go raw.PG_FreeInFinalizer(g.handle) })
	return group, nil
}

// NewGroup blocks until all ranks have called it with the same store.
func NewGroup(ctx context.Context, store *Store, rank, size int, options *GroupOptions) (*Group, error) {
	defer runtime.KeepAlive(store)
	var a arguments
	defer a.release()
	given := a.groupOptions(options)
	return newGroup(await(ctx, &a, func(group *raw.DdpGroup) raw.DdpError {
		return raw.PG_New(store.handle, int64(rank), int64(size), given, group)
	}))
}

// GroupFromEnv joins the job that `ddpffi run`, torchrun, mpirun or srun started this process in.
func GroupFromEnv(ctx context.Context, options *GroupOptions) (*Group, error) {
	return GroupFromURL(ctx, "env://", -1, -1, options)
}

// GroupFromURL forms a group at "env://", "tcp://host:port" or "file:///path". A rank or size of -1
// is read from the URL's query, or else from the environment.
func GroupFromURL(ctx context.Context, url string, rank, size int, options *GroupOptions) (*Group, error) {
	var a arguments
	defer a.release()
	place, given := a.text(url), a.groupOptions(options)
	return newGroup(await(ctx, &a, func(group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewFromURL(place, int64(rank), int64(size), given, group)
	}))
}

// JoinGroup waits until a running group calls [Group.Grow] with the same store.
func JoinGroup(ctx context.Context, store *Store, options *GroupOptions) (*Group, error) {
	defer runtime.KeepAlive(store)
	var a arguments
	defer a.release()
	given := a.groupOptions(options)
	return newGroup(await(ctx, &a, func(group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewJoined(store.handle, given, group)
	}))
}

// derive makes a collective call that gives another group, or none.
func (g *Group) derive(ctx context.Context, options *GroupOptions, form func(*raw.DdpGroupOptions, *raw.DdpGroup) raw.DdpError) (*Group, error) {
	c, handle := new(call), new(raw.DdpGroup)
	given := c.groupOptions(options)
	err := g.block(ctx, c, func() raw.DdpError { return form(given, handle) })
	return newGroup(*handle, err)
}

// Split is a collective in which the ranks of each color form a group, ordered by key and then by
// rank. A negative color gives nil.
func (g *Group) Split(ctx context.Context, color, key int, options *GroupOptions) (*Group, error) {
	return g.derive(ctx, options, func(given *raw.DdpGroupOptions, group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewSplit(g.handle, int64(color), int64(key), given, group)
	})
}

// Subgroup is a collective in which these ranks form a group, in this order. The others get nil.
func (g *Group) Subgroup(ctx context.Context, ranks []int, options *GroupOptions) (*Group, error) {
	return g.derive(ctx, options, func(given *raw.DdpGroupOptions, group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewSubgroup(g.handle, first(toInt64s(ranks)), count(ranks), given, group)
	})
}

// Shrink returns a group of the surviving ranks, each of which calls it once. A rank that is silent
// for the timeout is left out; 0 means the group's timeout and 2 seconds. Close the old group too.
func (g *Group) Shrink(ctx context.Context, timeout time.Duration) (*Group, error) {
	return g.derive(ctx, nil, func(_ *raw.DdpGroupOptions, group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewShrunk(g.handle, milliseconds(timeout), group)
	})
}

// Grow is a collective that admits the processes that wait in [JoinGroup]. It returns the group to
// use from now on, or nil if none waits.
func (g *Group) Grow(ctx context.Context, store *Store) (*Group, error) {
	defer runtime.KeepAlive(store)
	return g.derive(ctx, nil, func(_ *raw.DdpGroupOptions, group *raw.DdpGroup) raw.DdpError {
		return raw.PG_NewGrown(g.handle, store.handle, group)
	})
}

// Close lets pending work finish, and leaves the group. It returns the error of work that failed
// with nobody waiting for it. Go runs no exit handlers, so call it before the program ends.
func (g *Group) Close() error {
	if g.isJobs {
		return newError(ErrInvalidArgument, "this group belongs to a job: close the job")
	}
	runtime.SetFinalizer(g, nil)
	return check(raw.PG_Free(g.handle))
}

// Abort ends blocked and pending calls with [ErrAborted], here and on the peers.
func (g *Group) Abort() error {
	defer runtime.KeepAlive(g)
	return check(raw.PG_abort(g.handle))
}

// Rank returns this rank's number, from 0.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// Backend returns the backend that was chosen: "shm", "gloo" or "nccl".
func (g *Group) Backend() string { return g.backend }

// LocalRank returns this rank's number among the group's ranks on its host.
func (g *Group) LocalRank() (int, error) {
	defer runtime.KeepAlive(g)
	return number(func(rank *int64) raw.DdpError { return raw.PG_local_rank(g.handle, rank) })
}

// LocalSize returns the number of the group's ranks on this host.
func (g *Group) LocalSize() (int, error) {
	defer runtime.KeepAlive(g)
	return number(func(size *int64) raw.DdpError { return raw.PG_local_size(g.handle, size) })
}

// GlobalRank returns the number that a rank has in the group that the first split started from.
func (g *Group) GlobalRank(rank int) (int, error) {
	defer runtime.KeepAlive(g)
	return number(func(global *int64) raw.DdpError { return raw.PG_global_rank(g.handle, int64(rank), global) })
}

// HasFailed reports whether the group has failed, or this rank has heard that a peer has.
func (g *Group) HasFailed() (bool, error) {
	defer runtime.KeepAlive(g)
	return truth(func(failed *int32) raw.DdpError { return raw.PG_has_failed(g.handle, failed) })
}

// Stats returns what this rank has done in the group, as a JSON object.
func (g *Group) Stats() (json.RawMessage, error) {
	defer runtime.KeepAlive(g)
	return takeOne(result(func(stats *raw.DdpBytes) raw.DdpError { return raw.PG_stats(g.handle, stats) }))
}

// LostRanks returns the ranks of the old group that a shrunk group lacks.
func (g *Group) LostRanks() []int { return append([]int(nil), g.lostRanks...) }
