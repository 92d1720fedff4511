// Package raw is all of ddpffi.h under its own names, with the first letter in upper case. That
// header is its reference, and nothing here checks a pointer or keeps memory alive.
//
// Handles, callbacks, user data and the pointers inside structs are uintptr, because cgo refuses Go
// memory that holds Go pointers. Pin what they point to, or take it from C's allocator.
package raw
