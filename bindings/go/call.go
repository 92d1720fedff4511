package ddpffi

import (
	"context"
	"runtime"
	"unsafe"

	"ddpffi/raw"
)

// AnySource receives from whichever rank sends.
const AnySource = raw.DDP_ANY_SOURCE

// Op says how the ranks' values are combined. The zero value is [Sum].
type Op struct {
	number int32
	factor float64
}

// Integers wrap around, and their Avg is rounded toward zero.
var (
	Sum     = Op{number: raw.DDP_SUM}
	Avg     = Op{number: raw.DDP_AVG}
	Product = Op{number: raw.DDP_PRODUCT}
	Min     = Op{number: raw.DDP_MIN}
	Max     = Op{number: raw.DDP_MAX}
	BitAnd  = Op{number: raw.DDP_BAND}
	BitOr   = Op{number: raw.DDP_BOR}
	BitXor  = Op{number: raw.DDP_BXOR}
)

// PremulSum is the sum of each rank's values times that rank's factor.
func PremulSum(factor float64) Op { return Op{raw.DDP_PREMUL_SUM, factor} }

func (op Op) options() *raw.DdpCallOptions {
	if op.number != raw.DDP_PREMUL_SUM {
		return nil
	}
	return &raw.DdpCallOptions{StructSize: int64(unsafe.Sizeof(raw.DdpCallOptions{})), PremulFactor: op.factor}
}

// A call is a collective or a message that is being made.
type call struct {
	arguments
	work    *raw.DdpWork // Nil if the call blocks.
	message *message     // Nil for a collective.
	isRecv  bool
}

type message struct {
	refuse    func(group raw.DdpGroup, peer, tag int64, reason *byte) raw.DdpError
	peer, tag int
}

func newStartedCall() *call {
	return &call{arguments: arguments{outlivesCall: true}, work: new(raw.DdpWork)}
}

// refuse takes the place of a call with invalid arguments, so that the peers do not wait for it.
func (g *Group) refuse(c *call) error {
	reason := cString(c.err.Error())
	if m := c.message; m != nil {
		raw.Error_Free(m.refuse(g.handle, int64(m.peer), int64(m.tag), reason))
	} else {
		raw.Error_Free(raw.PG_refuse(g.handle, reason))
	}
	return c.err
}

func (g *Group) block(ctx context.Context, c *call, submit func() raw.DdpError) error {
	defer runtime.KeepAlive(g)
	defer c.release()
	if c.err != nil {
		return g.refuse(c)
	}
	if err := cancelled(ctx); err != nil {
		// Otherwise this rank's next call would be paired with the peers' present one.
		raw.Error_Free(raw.PG_abort(g.handle))
		return err
	}
	return interruptible(ctx, submit)
}

func (g *Group) start(c *call, submit func() raw.DdpError) (*Work, error) {
	defer runtime.KeepAlive(g)
	if c.err != nil {
		c.release()
		return nil, g.refuse(c)
	}
	if err := check(submit()); err != nil {
		c.release()
		return nil, err
	}
	return newWork(g, c), nil
}
