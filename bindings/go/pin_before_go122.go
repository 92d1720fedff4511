//go:build !go1.22

package ddpffi

import "unsafe"

// These releases never move what is on the heap, and holding a pointer puts its target there.
type pinner struct{ held []unsafe.Pointer }

func (p *pinner) Pin(pointer unsafe.Pointer) { p.held = append(p.held, pointer) }
func (p *pinner) Unpin()                     { p.held = nil }
