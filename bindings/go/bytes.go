package ddpffi

import (
	"context"

	"ddpffi/raw"
)

// AllGatherBytes returns every rank's value. Here and in the other calls on bytes, the receivers
// need not know the lengths.
func (g *Group) AllGatherBytes(ctx context.Context, value []byte) ([][]byte, error) {
	c, results := new(call), make([]raw.DdpBytes, g.size)
	return takeAll(results, g.block(ctx, c, func() raw.DdpError {
		return raw.PG_allgather_bytes(g.handle, c.slices(value), count(results), nil, first(results))
	}))
}

// GatherBytes returns every rank's value on the root, and nil on the others.
func (g *Group) GatherBytes(ctx context.Context, value []byte, root int) ([][]byte, error) {
	c, results := new(call), []raw.DdpBytes(nil)
	if g.rank == root {
		results = make([]raw.DdpBytes, g.size)
	}
	return takeAll(results, g.block(ctx, c, func() raw.DdpError {
		return raw.PG_gather_bytes(g.handle, c.slices(value), count(results), int64(root), nil, first(results))
	}))
}

// BroadcastBytes returns the root's value. The others' is ignored.
func (g *Group) BroadcastBytes(ctx context.Context, value []byte, root int) ([]byte, error) {
	c, received := new(call), new(raw.DdpBytes)
	err := g.block(ctx, c, func() raw.DdpError {
		return raw.PG_broadcast_bytes(g.handle, c.slices(value), 1, int64(root), nil, received)
	})
	return takeOne(*received, err)
}

// ScatterBytes returns the root's values[r] on rank r. The others pass no values.
func (g *Group) ScatterBytes(ctx context.Context, values [][]byte, root int) ([]byte, error) {
	c, received := new(call), new(raw.DdpBytes)
	err := g.block(ctx, c, func() raw.DdpError {
		return raw.PG_scatter_bytes(g.handle, c.slices(values...), count(values), int64(root), nil, received)
	})
	return takeOne(*received, err)
}

// SendBytes sends a value, and waits until [Group.RecvBytes] has received it.
func (g *Group) SendBytes(ctx context.Context, value []byte, destination, tag int) error {
	c := new(call)
	return g.block(ctx, c, func() raw.DdpError {
		return raw.PG_send_bytes(g.handle, c.slices(value), 1, int64(destination), int64(tag), nil)
	})
}

// RecvBytes receives a value from the source, which may be [AnySource].
func (g *Group) RecvBytes(ctx context.Context, source, tag int) (value []byte, sender int, err error) {
	from, received := new(int64), new(raw.DdpBytes)
	err = g.block(ctx, new(call), func() raw.DdpError {
		return raw.PG_recv_bytes(g.handle, 1, int64(source), int64(tag), nil, from, received)
	})
	value, err = takeOne(*received, err)
	return value, int(*from), err
}
