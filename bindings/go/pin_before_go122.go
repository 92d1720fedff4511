//go:build !go1.22

package ddpffi

import "unsafe"

// These releases never move what is on the heap, and holding a pointer puts its target there.
type pinner struct {
	few  [2]unsafe.Pointer // So that most calls allocate nothing here.
	held []unsafe.Pointer
}

func (p *pinner) Pin(pointer unsafe.Pointer) {
	if p.held == nil {
		p.held = p.few[:0]
	}
	p.held = append(p.held, pointer)
}

func (p *pinner) Unpin() { *p = pinner{} }
