// A rank of the conformance suite in Go.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"ddpffi"
)

type rank struct {
	ctx                        context.Context
	opened                     []io.Closer
	store                      *ddpffi.Store
	group                      *ddpffi.Group
	reducer                    *ddpffi.Reducer
	job                        *ddpffi.Job
	values, gradients, buffers []array
}

func (r *rank) useStore(store *ddpffi.Store, err error) (any, error) {
	if err == nil {
		r.store, r.opened = store, append(r.opened, store)
	}
	return "", err
}

func (r *rank) moveTo(group *ddpffi.Group, err error) (any, error) {
	if group == nil {
		return "none", err
	}
	r.group, r.opened = group, append(r.opened, group)
	return fmt.Sprint(group.Rank(), group.Size(), " ", commas(group.LostRanks())), nil
}

func (r *rank) moveToPart(group *ddpffi.Group, err error) (any, error) {
	var global []int
	for rank := 0; group != nil && rank < group.Size(); rank++ {
		global = append(global, must(group.GlobalRank(rank)))
	}
	place, err := r.moveTo(group, err)
	return fmt.Sprint(place, " ", commas(global)), err
}

func (r *rank) run(c command) (any, error) {
	ctx, key, keys, values := r.ctx, c.text("key"), c.values["key"], c.bytes()
	timeout := time.Duration(c.number("timeout")) * time.Millisecond
	options := &ddpffi.GroupOptions{Backend: c.text("backend"), Timeout: timeout}
	switch c.name {
	case "reset":
		for ; len(r.opened) > 0; r.opened = r.opened[:len(r.opened)-1] {
			if err := r.opened[len(r.opened)-1].Close(); err != nil && !errors.Is(err, ddpffi.ErrClosed) {
				return nil, err
			}
		}
		return "", nil
	case "file_store":
		return r.useStore(ddpffi.NewFileStore(ctx, c.text("path"), 0, nil))
	case "tcp_store":
		return r.useStore(ddpffi.NewTCPStore(ctx, "127.0.0.1", c.number("port"), &ddpffi.StoreOptions{IsMaster: c.number("master") == 1}))
	case "prefix":
		return r.useStore(r.store.WithPrefix(key))
	case "store_timeout":
		return "", r.store.SetTimeout(timeout)
	case "set":
		return "", r.store.Set(ctx, key, values[0])
	case "append":
		return "", r.store.Append(ctx, key, values[0])
	case "wait":
		return "", r.store.Wait(ctx, keys...)
	case "multi_set":
		return "", r.store.MultiSet(ctx, map[string][]byte{keys[0]: values[0], keys[1]: values[1]})
	case "get":
		return quotedOne(r.store.Get(ctx, key))
	case "compare_set":
		return quotedOne(r.store.CompareSet(ctx, key, values[0], values[1]))
	case "multi_get":
		return quoted(r.store.MultiGet(ctx, keys...))
	case "add":
		return r.store.Add(ctx, key, int64(c.number("amount")))
	case "has":
		return r.store.Has(ctx, keys...)
	case "delete":
		return r.store.Delete(ctx, key)

	case "group":
		return r.moveTo(ddpffi.NewGroup(ctx, r.store, c.number("rank"), c.number("size"), options))
	case "join":
		return r.moveTo(ddpffi.JoinGroup(ctx, r.store, options))
	case "grow":
		for ; ; time.Sleep(10 * time.Millisecond) {
			if grown, err := r.group.Grow(ctx, r.store); grown != nil || err != nil {
				return r.moveTo(grown, err)
			}
		}
	case "shrink":
		return r.moveTo(r.group.Shrink(ctx, 0))
	case "split":
		return r.moveToPart(r.group.Split(ctx, c.number("color"), c.number("key"), nil))
	case "subgroup":
		return r.moveToPart(r.group.Subgroup(ctx, c.numbers("ranks"), nil))
	case "abort":
		return "", r.group.Abort()
	case "close":
		return "", r.group.Close()

	case "all_gather_bytes":
		return quoted(r.group.AllGatherBytes(ctx, values[0]))
	case "gather_bytes":
		return quoted(r.group.GatherBytes(ctx, values[0], c.number("root")))
	case "broadcast_bytes":
		return quotedOne(r.group.BroadcastBytes(ctx, values[0], c.number("root")))
	case "scatter_bytes":
		return quotedOne(r.group.ScatterBytes(ctx, values, c.number("root")))
	case "send_bytes":
		return "", r.group.SendBytes(ctx, values[0], c.peer(), c.number("tag"))
	case "recv_bytes":
		value, sender, err := r.group.RecvBytes(ctx, c.peer(), c.number("tag"))
		return fmt.Sprintf("'%s' %d", value, sender), err

	case "shard":
		indices, err := ddpffi.Sampler{
			Samples: c.number("samples"), Seed: int64(c.number("seed")), Epoch: c.number("epoch"),
			Start: c.number("start"), SkipShuffle: c.number("shuffle") == 0,
			Tail: map[string]ddpffi.Tail{"drop": ddpffi.TailDrop, "uneven": ddpffi.TailUneven}[c.text("tail")],
		}.Indices(c.number("rank"), c.number("size"))
		return commas(indices), err
	case "reducer":
		return "", r.makeReducer(c)
	case "attach":
		err := r.reducer.Attach(ctx, r.group)
		return show(r.values) + " " + show(r.buffers), err
	case "sync":
		err := r.sync(c, c.numbers("mark"))
		reply := show(r.gradients)
		for i := range r.gradients {
			reply += fmt.Sprint(" ", must(r.reducer.HasGradient(fmt.Sprint("p", i))))
		}
		return reply, err
	case "weight":
		return "", r.reducer.SetWeight(c.float("value"))
	case "join_reducer":
		return r.reducer.Join(ctx, false)
	case "job":
		job, err := ddpffi.NewJob(ctx, named("p", r.values), &ddpffi.JobOptions{
			Group: options, Store: r.store, Rank: c.number("rank"), Size: c.number("size"),
			MinSize: c.number("min_size"), Checkpoint: c.text("checkpoint"),
		})
		if err != nil {
			return nil, err
		}
		r.job, r.opened = job, append(r.opened, job)
		return fmt.Sprint(job.Steps(), " ", show(r.values)), nil
	case "step":
		if err := r.job.Step(ctx, func(group *ddpffi.Group) error { return r.step(c, group) }); err != nil {
			return nil, err
		}
		return fmt.Sprint(r.job.Steps(), must(r.job.Group()).Size(), " ", show(r.values)), nil
	case "on_one_rank":
		return quotedOne(r.job.OnOneRank(ctx, func() ([]byte, error) { return values[0], nil }))
	}
	out := c.arrays("out")
	sender, err := block(ctx, r.group, c, tensorsOf(out))
	return fmt.Sprint(show(out), " ", sender), err
}

func named(letter string, arrays []array) (tensors []ddpffi.Named) {
	for i, each := range arrays {
		tensors = append(tensors, ddpffi.Named{Name: fmt.Sprint(letter, i), Tensor: each.tensor})
	}
	return tensors
}

var errOnPurpose = &ddpffi.Error{Code: ddpffi.ErrCallback, Message: "this fails"}

var hooks = map[string]ddpffi.Hook{
	"allreduce":     ddpffi.HookAllreduce,
	"fp16_compress": ddpffi.HookFp16Compress,
	"maximum": ddpffi.HookFunc(func(ctx context.Context, group *ddpffi.Group, bucket *ddpffi.Bucket) error {
		return group.AllReduce(ctx, bucket.Buffer, ddpffi.Max)
	}),
	"failing": ddpffi.HookFunc(func(context.Context, *ddpffi.Group, *ddpffi.Bucket) error { return errOnPurpose }),
}

func (r *rank) makeReducer(c command) (err error) {
	r.values, r.gradients, r.buffers = c.arrays("out"), c.arrays("out"), c.arrays("buffer")
	var parameters []ddpffi.Parameter
	for i, each := range named("p", r.values) {
		parameters = append(parameters, ddpffi.Parameter{Name: each.Name, Value: each.Tensor, Gradient: r.gradients[i].tensor})
	}
	r.reducer, err = ddpffi.NewReducer(parameters, &ddpffi.ReducerOptions{Buffers: named("b", r.buffers), Hook: hooks[c.text("hook")]})
	r.opened = append(r.opened, r.reducer)
	return err
}

func (r *rank) sync(c command, marks []int) error {
	for i, given := range c.arrays("in") {
		copy(r.gradients[i].floats(), given.floats())
	}
	for _, index := range marks {
		if err := r.reducer.MarkReady(fmt.Sprint("p", index)); err != nil {
			return err
		}
	}
	return r.reducer.Sync(r.ctx)
}

func (r *rank) step(c command, group *ddpffi.Group) error {
	if err := r.reducer.Attach(r.ctx, group); err != nil {
		return err
	}
	if err := r.sync(c, []int{0}); err != nil {
		return err
	}
	for i, slope := range r.gradients[0].floats() {
		r.values[0].floats()[i] += slope
	}
	switch c.text("then") {
	case "fail":
		return errOnPurpose
	case "stop":
		return r.job.RequestStop()
	}
	return nil
}

func main() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	r := &rank{ctx: ctx}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var reply any
		var err error
		if line := lines.Text(); strings.HasPrefix(line, "start ") {
			reply, err = startAll(ctx, r.group, strings.Split(strings.TrimPrefix(line, "start "), "&"))
		} else {
			reply, err = r.run(parse(strings.TrimPrefix(line, "block ")))
		}
		if failure := new(ddpffi.Error); errors.As(err, &failure) {
			reply = fmt.Sprintf("error %d %s # %q", failure.Code, commas(failure.Ranks), failure.Message)
		} else if err != nil {
			panic(err)
		}
		fmt.Println(reply)
	}
}
