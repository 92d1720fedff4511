package ddpffi

import (
	"unsafe"

	"ddpffi/raw"
)

// Tail says what happens when the ranks cannot all have as many samples.
type Tail int32

// The choices for [Sampler.Tail].
const (
	TailPad    Tail = raw.DDP_TAIL_PAD    // The epoch's first samples are repeated.
	TailDrop   Tail = raw.DDP_TAIL_DROP   // The last are left out.
	TailUneven Tail = raw.DDP_TAIL_UNEVEN // Some ranks have one more: see Reducer.Join.
)

// Sampler shares out a data set in the order of torch's DistributedSampler.
type Sampler struct {
	Samples     int // The size of the data set.
	Seed        int64
	Epoch       int
	Start       int // How many samples all ranks together have already taken in this epoch.
	SkipShuffle bool
	Tail        Tail
}

// Indices returns one rank's share of the epoch. It sends nothing.
func (s Sampler) Indices(rank, size int) ([]int, error) {
	options := &raw.DdpShardOptions{
		StructSize:  int64(unsafe.Sizeof(raw.DdpShardOptions{})),
		Seed:        s.Seed,
		Epoch:       int64(s.Epoch),
		Start:       int64(s.Start),
		SkipShuffle: flag(s.SkipShuffle),
		Tail:        int32(s.Tail),
	}
	length, err := result(func(length *int64) raw.DdpError {
		return raw.Ddpffi_shard_length(int64(s.Samples), int64(rank), int64(size), options, length)
	})
	if err != nil {
		return nil, err
	}
	indices := make([]int64, length)
	if err := check(raw.Ddpffi_shard_indices(int64(s.Samples), int64(rank), int64(size), options, length, first(indices))); err != nil {
		return nil, err
	}
	return toInts(indices), nil
}
