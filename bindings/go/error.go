package ddpffi

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"ddpffi/raw"
)

// Code is the kind of an [Error]. Test for one with errors.Is(err, ddpffi.ErrMismatch).
type Code int32

// The codes of ddpffi.h.
const (
	ErrInvalidArgument Code = raw.DDP_ERROR_INVALID_ARGUMENT
	ErrClosed          Code = raw.DDP_ERROR_CLOSED
	ErrUnsupported     Code = raw.DDP_ERROR_UNSUPPORTED
	ErrMismatch        Code = raw.DDP_ERROR_MISMATCH // Nothing was written, and the group still works.
	ErrTimeout         Code = raw.DDP_ERROR_TIMEOUT
	ErrPeerLost        Code = raw.DDP_ERROR_PEER_LOST
	ErrInterrupted     Code = raw.DDP_ERROR_INTERRUPTED
	ErrAborted         Code = raw.DDP_ERROR_ABORTED
	ErrSystem          Code = raw.DDP_ERROR_SYSTEM
	ErrCallback        Code = raw.DDP_ERROR_CALLBACK
	ErrInternal        Code = raw.DDP_ERROR_INTERNAL
)

func (c Code) Error() string { return fmt.Sprintf("ddpffi: error code %d", int32(c)) }

// Error is a failure of a call. It wraps the context's error if that ended the call, and a
// [syscall.Errno] if the operating system refused something.
type Error struct {
	Code        Code
	Message     string
	Ranks       []int  // The ranks at fault, ascending.
	Operation   string // The call in which the error arose, if any.
	IsBystander bool   // This rank only suffers from another's fault.
	cause       error
}

func (e *Error) Error() string { return "ddpffi: " + e.Message }

// Is reports whether target is the error's [Code].
func (e *Error) Is(target error) bool { return target == error(e.Code) }

// Unwrap returns the error's cause, if it has one.
func (e *Error) Unwrap() error { return e.cause }

func newError(code Code, format string, arguments ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, arguments...)}
}

// check converts and frees the library's error.
func check(handle raw.DdpError) error {
	if handle == 0 {
		return nil
	}
	defer raw.Error_Free(handle)
	err := &Error{
		Code:        Code(raw.Error_code(handle)),
		Message:     raw.Error_message(handle),
		Operation:   raw.Error_operation(handle),
		IsBystander: raw.Error_is_bystander(handle) != 0,
	}
	for i := int64(0); i < raw.Error_rank_count(handle); i++ {
		err.Ranks = append(err.Ranks, int(raw.Error_rank(handle, i)))
	}
	if errno := raw.Error_errno(handle); errno != 0 {
		err.cause = syscall.Errno(errno)
	}
	return err
}

// toLibrary makes the library's error for one of Go's.
func toLibrary(err error) raw.DdpError {
	if err == nil {
		return 0
	}
	ours := &Error{Code: ErrCallback, Message: err.Error()}
	errors.As(err, &ours)
	return raw.Error_New(int32(ours.Code), cString(ours.Message))
}

func cString(text string) *byte {
	return &append([]byte(strings.ReplaceAll(text, "\x00", " ")), 0)[0]
}
