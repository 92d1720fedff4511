package ddpffi_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	. "ddpffi"
	"ddpffi/raw"
)

var background = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(t *testing.T, got any, want string) {
	t.Helper()
	if fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func expectError(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("got %v, want %v", err, target)
		}
	}
}

// pair returns both ranks of a group.
func pair(t *testing.T) (*Group, *Group) {
	store, second := must(NewHashStore(nil)), make(chan *Group)
	options := &GroupOptions{Timeout: 20 * time.Second}
	go func() { second <- must(NewGroup(background, store, 1, 2, options)) }()
	a, b := must(NewGroup(background, store, 0, 2, options)), <-second
	t.Cleanup(func() { a.Close(); b.Close(); store.Close() })
	return a, b
}

func alone(t *testing.T) *Group {
	group := must(NewGroup(background, must(NewHashStore(nil)), 0, 1, nil))
	t.Cleanup(func() { group.Close() })
	return group
}

func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(background, 30*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestTheLibraryIsAtLeastAsNewAsTheRawLayer(t *testing.T) {
	expect(t, ABIVersion() >= raw.DDP_ABI_VERSION, "true")
}

func TestACancelledCollectiveAbortsItsGroup(t *testing.T) {
	cancelled, cancel := context.WithCancel(background)
	cancel()
	for _, ctx := range []context.Context{soon(t), cancelled} {
		a, b := pair(t)
		expectError(t, a.Barrier(ctx), ErrInterrupted)
		expectError(t, a.Barrier(ctx), ctx.Err())
		_ = b.Barrier(background) // This succeeds if the other rank had arrived.
		expectError(t, b.Barrier(background), ErrAborted)
	}
}

func TestAContextEndsOnlyItsOwnWait(t *testing.T) {
	store, value := must(NewHashStore(nil)), make(chan []byte)
	patient, cancel := context.WithCancel(background)
	defer cancel()
	go func() { value <- must(must(store.WithPrefix("p")).Get(patient, "key")) }()
	_, err := store.Get(soon(t), "key")
	expectError(t, err, ErrInterrupted, context.DeadlineExceeded)
	expectError(t, store.Set(background, "p/key", []byte("late")), nil)
	expect(t, string(<-value), "late")
}

func TestWorkOutlivesACancelledWait(t *testing.T) {
	a, b := pair(t)
	values := []int{1}
	work := must(a.StartAllReduce(Of(values), Sum))
	expectError(t, work.Wait(soon(t)), context.DeadlineExceeded)
	expectError(t, b.AllReduce(background, Of([]int64{2}), Sum), nil)
	expectError(t, work.Wait(background), nil)
	expectError(t, work.Wait(background), nil)
	expect(t, values, "[3]")
}

func TestDroppedWorkKeepsItsMemoryUntilItEnds(t *testing.T) {
	a, b := pair(t)
	isFreed := make(chan bool, 1)
	func() {
		values := &[1024]int32{7}
		runtime.SetFinalizer(values, func(*[1024]int32) { isFreed <- true })
		must(a.StartBroadcast(Of(values[:]), 0))
	}()
	collect := func(rounds int) bool {
		for ; rounds > 0 && len(isFreed) == 0; rounds-- {
			runtime.GC()
			time.Sleep(5 * time.Millisecond)
		}
		return len(isFreed) > 0
	}
	expect(t, collect(10), "false")
	received := make([]int32, 1024)
	expectError(t, b.Broadcast(background, Of(received), 0), nil)
	expect(t, received[0], "7")
	expect(t, collect(2000), "true")
}

func TestSlicesOfObjectsWithPointersPassCgosChecks(t *testing.T) {
	holder := &struct {
		next   *int
		values [2]byte
	}{next: new(int), values: [2]byte{'a', 'b'}}
	group := alone(t)
	expectError(t, group.AllReduce(background, Of(holder.values[:]), PremulSum(1)), nil)
	expect(t, must(group.AllGatherBytes(background, holder.values[:])), "[[97 98]]")
	expectError(t, must(NewHashStore(nil)).Set(background, "key", holder.values[:]), nil)
}

func TestInvalidArgumentsAreRefusedAndThePeerIsTold(t *testing.T) {
	a, b := pair(t)
	six := make([]float32, 6)
	for _, tensor := range []Tensor{{}, Of(six, 7), Of(six, -2, -3), Of(six[:0], 1<<32, 1<<32)} {
		expectError(t, a.AllReduce(background, tensor, Sum), ErrInvalidArgument)
		expectError(t, b.AllReduce(background, Of(six), Sum), ErrMismatch)
		expectError(t, a.Send(background, tensor, 1, 0), ErrInvalidArgument)
		_, err := b.Recv(background, Of(six), 0, 0)
		expectError(t, err, ErrMismatch)
	}
	expectError(t, must(NewHashStore(nil)).Set(background, "a\x00b", nil), ErrInvalidArgument)
	_, err := NewFileStore(background, t.TempDir()+"/absent/file", 0, nil)
	expectError(t, err, ErrSystem, syscall.ENOENT)
	expectError(t, a.Close(), nil)
	expectError(t, a.Barrier(background), ErrClosed)
}

func syncWith(t *testing.T, hook HookFunc) ([]float32, error) {
	gradient := []float32{1, 2}
	reducer := must(NewReducer([]Parameter{{"w", Of([]float32{0, 0}), Of(gradient)}}, &ReducerOptions{Hook: hook}))
	defer reducer.Close()
	expectError(t, reducer.Sync(background), ErrInvalidArgument)
	expectError(t, reducer.Attach(background, alone(t)), nil)
	expectError(t, reducer.MarkReady("w"), nil)
	return gradient, reducer.Sync(background)
}

func TestABucketEndsWithItsHook(t *testing.T) {
	var kept *Bucket
	seen := make([]float32, 2)
	gradient, err := syncWith(t, func(_ context.Context, group *Group, bucket *Bucket) error {
		kept = bucket
		_, err := group.StartAllReduce(bucket.Buffer, Sum)
		expectError(t, err, ErrInvalidArgument)
		expectError(t, Copy(Of(make([]int32, 2)), bucket.Buffer), ErrInvalidArgument)
		expectError(t, Copy(Of(seen), bucket.Buffer), nil)
		return Copy(bucket.Gradients[0].Tensor, Of([]float32{5, 6}))
	})
	expect(t, []any{seen, gradient, err, kept.Gradients[0].Name, kept.IsLast}, "[[1 2] [5 6] <nil> w true]")
	expectError(t, Copy(Of(seen), kept.Buffer), ErrClosed)
	expectError(t, alone(t).AllReduce(background, kept.Buffer, Sum), ErrClosed)
}

func TestAFunctionsErrorAndPanicComeOutAsThemselves(t *testing.T) {
	own, state := errors.New("mine"), []int{1}
	_, err := syncWith(t, func(context.Context, *Group, *Bucket) error { return own })
	expectError(t, err, own)

	job := must(NewJob(background, []Named{{"n", Of(state)}}, &JobOptions{Store: must(NewHashStore(nil)), Size: 1}))
	defer job.Close()
	_, err = job.OnOneRank(background, func() ([]byte, error) { return nil, own })
	expectError(t, err, own)
	for _, call := range []func(){
		func() { syncWith(t, func(context.Context, *Group, *Bucket) error { panic(own) }) },
		func() { job.Step(background, func(*Group) error { state[0]++; panic(own) }) },
	} {
		func() {
			defer func() { expect(t, recover() == own, "true") }()
			call()
		}()
	}
	expect(t, []any{state, job.Steps()}, "[[1] 0]")
	expectError(t, must(job.Group()).Close(), ErrInvalidArgument)
}
