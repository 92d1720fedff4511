// Package ddpffi makes a Go program a rank of a distributed job, beside ranks in Go or any other
// language. It has collectives and messages on slices, data-parallel training and elastic jobs.
//
// Every call that can wait takes a context, and holds up only its own goroutine. It notices the end
// of the context within about a tenth of a second. A collective or message that is cancelled aborts
// its group, since the ranks are then out of step. A cancelled [Work.Wait] or store call harms
// nothing.
package ddpffi

import (
	"time"

	"ddpffi/raw"
)

// ABIVersion returns the version of the loaded library's C ABI.
func ABIVersion() int { return int(raw.Ddpffi_abi_version()) }

// LocalRank returns the launcher's number for this process among the ranks of its host, or -1.
func LocalRank() (int, error) { return number(raw.Ddpffi_local_rank) }

// WorldSize returns how many ranks the launcher has started on all hosts, or -1.
func WorldSize() (int, error) { return number(raw.Ddpffi_world_size) }

// result calls a function whose last parameter receives a T.
func result[T any](function func(*T) raw.DdpError) (T, error) {
	var value T
	err := check(function(&value))
	return value, err
}

func number(function func(*int64) raw.DdpError) (int, error) {
	value, err := result(function)
	return int(value), err
}

func truth(function func(*int32) raw.DdpError) (bool, error) {
	value, err := result(function)
	return value != 0, err
}

func flag(value bool) int32 {
	if value {
		return 1
	}
	return 0
}

// milliseconds rounds away from zero, because 0 means the default.
func milliseconds(duration time.Duration) int64 {
	whole := duration.Milliseconds()
	if rest := duration % time.Millisecond; rest > 0 {
		whole++
	} else if rest < 0 {
		whole--
	}
	return whole
}

func toInt64s(values []int) []int64 {
	converted := make([]int64, len(values))
	for i, value := range values {
		converted[i] = int64(value)
	}
	return converted
}

func toInts(values []int64) []int {
	converted := make([]int, len(values))
	for i, value := range values {
		converted[i] = int(value)
	}
	return converted
}

func first[T any](values []T) *T {
	if len(values) == 0 {
		return nil
	}
	return &values[0]
}

func count[T any](values []T) int64 { return int64(len(values)) }
