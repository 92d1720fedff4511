//go:build go1.22

package ddpffi

import "runtime"

type pinner = runtime.Pinner
