package ddpffi

import (
	"context"
	"runtime"
	"runtime/cgo"
	"unsafe"

	"ddpffi/raw"
)

// JobOptions may be nil, and a zero field means its default.
type JobOptions struct {
	Group *GroupOptions
	// With no store, the launcher's variables give the store, the rank and the size. With a store
	// and a Size of 0, the process joins a running job.
	Store           *Store
	Rank, Size      int
	Step            int    // The step that the state is at. A later checkpoint takes its place.
	MinSize         int    // With fewer ranks, the job waits for newcomers.
	Checkpoint      string // A folder to save the state in, and to resume from.
	CheckpointEvery int    // In steps. The default is 1000.
	Settings        string // Lines that must be equal on all ranks.
}

// Job takes steps that change its state, and goes on when ranks are lost or join. One goroutine at a
// time may use it, but any may call RequestStop.
type Job struct {
	handle raw.DdpJob
	memory *arguments
	group  *Group
}

// NewJob forms or joins a job, and returns once the tensors hold the job's state.
func NewJob(ctx context.Context, state []Named, options *JobOptions) (*Job, error) {
	if options == nil {
		options = &JobOptions{}
	}
	defer runtime.KeepAlive(options.Store)
	a := &arguments{outlivesCall: true}
	given := &raw.DdpJobOptions{
		StructSize:      int64(unsafe.Sizeof(raw.DdpJobOptions{})),
		Group:           a.address(unsafe.Pointer(a.groupOptions(options.Group))),
		Rank:            int64(options.Rank),
		Size:            int64(options.Size),
		Step:            int64(options.Step),
		MinSize:         int64(options.MinSize),
		Checkpoint:      a.optionalText(options.Checkpoint),
		CheckpointEvery: int64(options.CheckpointEvery),
		Settings:        a.optionalText(options.Settings),
	}
	if options.Store != nil {
		given.Store = options.Store.handle
	}
	tensors := a.named(state)
	handle, err := await(ctx, a, func(job *raw.DdpJob) raw.DdpError {
		return raw.Job_New(first(tensors), count(tensors), given, job)
	})
	if err != nil {
		a.release()
		return nil, err
	}
	job := &Job{handle: handle, memory: a}
	// Close does not release the memory, since another goroutine may still be in a call.
	runtime.SetFinalizer(job, func(j *Job) {
		raw.Error_Free(raw.Job_Free(j.handle))
		j.memory.release()
	})
	return job, nil
}

// Close leaves the job. Any other ranks go on.
func (j *Job) Close() error {
	defer runtime.KeepAlive(j)
	return check(raw.Job_Free(j.handle))
}

// Steps returns how many steps are finished, or -1 after Close.
func (j *Job) Steps() int {
	defer runtime.KeepAlive(j)
	steps, err := number(func(steps *int64) raw.DdpError { return raw.Job_step(j.handle, steps) })
	if err != nil {
		return -1
	}
	return steps
}

// Group returns the present group, which the job closes when it moves to another.
func (j *Job) Group() (*Group, error) {
	defer runtime.KeepAlive(j)
	handle, err := result(func(group *raw.DdpGroup) raw.DdpError { return raw.Job_group(j.handle, group) })
	if err != nil {
		return nil, err
	}
	if j.group == nil || j.group.handle != handle {
		j.group = describeGroup(handle)
		j.group.isJobs = true
	}
	return j.group, nil
}

// Step runs one attempt at the next step, which is applied whole or not at all. If a rank is lost,
// the others regroup and Step returns nil, perhaps with the step undone: loop on [Job.Steps]. Any
// other error of the function undoes the step, and is returned.
func (j *Job) Step(ctx context.Context, function func(group *Group) error) error {
	defer runtime.KeepAlive(j)
	if _, err := await(ctx, &arguments{}, func(*struct{}) raw.DdpError { return raw.Job_begin_step(j.handle) }); err != nil {
		return err
	}
	var o outcome
	failure := o.run(func() error {
		group, err := j.Group()
		if err != nil {
			return err
		}
		return function(group)
	})
	return o.resume(interruptible(ctx, func() raw.DdpError { return raw.Job_end_step(j.handle, failure) }))
}

// OnOneRank is called by every rank. One runs the function, and all get its result or its error. If
// that rank is lost, another runs it again.
func (j *Job) OnOneRank(ctx context.Context, function func() ([]byte, error)) ([]byte, error) {
	defer runtime.KeepAlive(j)
	var a arguments
	defer a.release()
	var o outcome
	data := cgo.NewHandle(func(result *raw.DdpSlice) raw.DdpError {
		return o.run(func() error {
			value, err := function()
			*result = *a.slices(value)
			return err
		})
	})
	defer data.Delete()
	value, err := takeOne(await(ctx, &a, func(result *raw.DdpBytes) raw.DdpError {
		return raw.Job_on_one_rank(j.handle, jobCallback, uintptr(data), result)
	}))
	return value, o.resume(err)
}

// RequestStop makes the job save as the present step ends, if it has a folder for that. That Step
// then returns [ErrInterrupted] on this rank, and the others go on.
func (j *Job) RequestStop() error {
	defer runtime.KeepAlive(j)
	return check(raw.Job_request_stop(j.handle))
}
