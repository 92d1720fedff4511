package ddpffi

import (
	"context"

	"ddpffi/raw"
)

// AllReduce replaces the tensor by its reduction over the ranks.
func (g *Group) AllReduce(ctx context.Context, tensor Tensor, op Op) error {
	c := new(call)
	return g.block(ctx, c, g.allReduce(c, tensor, op))
}

// StartAllReduce starts [Group.AllReduce].
func (g *Group) StartAllReduce(tensor Tensor, op Op) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allReduce(c, tensor, op))
}

func (g *Group) allReduce(c *call, tensor Tensor, op Op) func() raw.DdpError {
	given, options := c.tensors(tensor), op.options()
	return func() raw.DdpError {
		return raw.PG_allreduce(g.handle, given, 1, op.number, options, c.work)
	}
}

// AllReduceCoalesced does an AllReduce of each tensor, in one call.
func (g *Group) AllReduceCoalesced(ctx context.Context, tensors []Tensor, op Op) error {
	c := new(call)
	return g.block(ctx, c, g.allReduceCoalesced(c, tensors, op))
}

// StartAllReduceCoalesced starts [Group.AllReduceCoalesced].
func (g *Group) StartAllReduceCoalesced(tensors []Tensor, op Op) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allReduceCoalesced(c, tensors, op))
}

func (g *Group) allReduceCoalesced(c *call, tensors []Tensor, op Op) func() raw.DdpError {
	given, options := c.tensors(tensors...), op.options()
	return func() raw.DdpError {
		return raw.PG_allreduce_coalesced(g.handle, given, count(tensors), op.number, options, c.work)
	}
}

// Broadcast replaces the tensor's values by the root's.
func (g *Group) Broadcast(ctx context.Context, tensor Tensor, root int) error {
	c := new(call)
	return g.block(ctx, c, g.broadcast(c, tensor, root))
}

// StartBroadcast starts [Group.Broadcast].
func (g *Group) StartBroadcast(tensor Tensor, root int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.broadcast(c, tensor, root))
}

func (g *Group) broadcast(c *call, tensor Tensor, root int) func() raw.DdpError {
	given := c.tensors(tensor)
	return func() raw.DdpError {
		return raw.PG_broadcast(g.handle, given, 1, int64(root), nil, c.work)
	}
}

// BroadcastCoalesced does a Broadcast of each tensor, in one call.
func (g *Group) BroadcastCoalesced(ctx context.Context, tensors []Tensor, root int) error {
	c := new(call)
	return g.block(ctx, c, g.broadcastCoalesced(c, tensors, root))
}

// StartBroadcastCoalesced starts [Group.BroadcastCoalesced].
func (g *Group) StartBroadcastCoalesced(tensors []Tensor, root int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.broadcastCoalesced(c, tensors, root))
}

func (g *Group) broadcastCoalesced(c *call, tensors []Tensor, root int) func() raw.DdpError {
	given := c.tensors(tensors...)
	return func() raw.DdpError {
		return raw.PG_broadcast_coalesced(g.handle, given, count(tensors), 0, int64(root), nil, c.work)
	}
}

// Reduce replaces the root's tensor by the reduction. The others' are only read.
func (g *Group) Reduce(ctx context.Context, tensor Tensor, root int, op Op) error {
	c := new(call)
	return g.block(ctx, c, g.reduce(c, tensor, root, op))
}

// StartReduce starts [Group.Reduce].
func (g *Group) StartReduce(tensor Tensor, root int, op Op) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.reduce(c, tensor, root, op))
}

func (g *Group) reduce(c *call, tensor Tensor, root int, op Op) func() raw.DdpError {
	given, options := c.tensors(tensor), op.options()
	return func() raw.DdpError {
		return raw.PG_reduce(g.handle, given, int64(root), op.number, options, c.work)
	}
}

// AllGather fills outputs[r] with rank r's input. Shapes may differ between ranks.
func (g *Group) AllGather(ctx context.Context, outputs []Tensor, input Tensor) error {
	c := new(call)
	return g.block(ctx, c, g.allGather(c, outputs, input))
}

// StartAllGather starts [Group.AllGather].
func (g *Group) StartAllGather(outputs []Tensor, input Tensor) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allGather(c, outputs, input))
}

func (g *Group) allGather(c *call, outputs []Tensor, input Tensor) func() raw.DdpError {
	out, in := c.tensors(outputs...), c.tensors(input)
	return func() raw.DdpError {
		return raw.PG_allgather(g.handle, out, count(outputs), in, nil, c.work)
	}
}

// AllGatherIntoTensor fills the output with all ranks' inputs, end to end.
func (g *Group) AllGatherIntoTensor(ctx context.Context, output, input Tensor) error {
	c := new(call)
	return g.block(ctx, c, g.allGatherIntoTensor(c, output, input))
}

// StartAllGatherIntoTensor starts [Group.AllGatherIntoTensor].
func (g *Group) StartAllGatherIntoTensor(output, input Tensor) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allGatherIntoTensor(c, output, input))
}

func (g *Group) allGatherIntoTensor(c *call, output, input Tensor) func() raw.DdpError {
	out, in := c.tensors(output), c.tensors(input)
	return func() raw.DdpError {
		return raw.PG_allgather_into_tensor(g.handle, out, in, nil, c.work)
	}
}

// Gather is AllGather to the root alone. The others pass no outputs.
func (g *Group) Gather(ctx context.Context, outputs []Tensor, input Tensor, root int) error {
	c := new(call)
	return g.block(ctx, c, g.gather(c, outputs, input, root))
}

// StartGather starts [Group.Gather].
func (g *Group) StartGather(outputs []Tensor, input Tensor, root int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.gather(c, outputs, input, root))
}

func (g *Group) gather(c *call, outputs []Tensor, input Tensor, root int) func() raw.DdpError {
	out, in := c.tensors(outputs...), c.tensors(input)
	return func() raw.DdpError {
		return raw.PG_gather(g.handle, out, count(outputs), in, int64(root), nil, c.work)
	}
}

// Scatter fills rank r's output with the root's inputs[r]. The others pass no inputs.
func (g *Group) Scatter(ctx context.Context, output Tensor, inputs []Tensor, root int) error {
	c := new(call)
	return g.block(ctx, c, g.scatter(c, output, inputs, root))
}

// StartScatter starts [Group.Scatter].
func (g *Group) StartScatter(output Tensor, inputs []Tensor, root int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.scatter(c, output, inputs, root))
}

func (g *Group) scatter(c *call, output Tensor, inputs []Tensor, root int) func() raw.DdpError {
	out, in := c.tensors(output), c.tensors(inputs...)
	return func() raw.DdpError {
		return raw.PG_scatter(g.handle, out, in, count(inputs), int64(root), nil, c.work)
	}
}

// ReduceScatter fills rank r's output with the reduction of all ranks' inputs[r].
func (g *Group) ReduceScatter(ctx context.Context, output Tensor, inputs []Tensor, op Op) error {
	c := new(call)
	return g.block(ctx, c, g.reduceScatter(c, output, inputs, op))
}

// StartReduceScatter starts [Group.ReduceScatter].
func (g *Group) StartReduceScatter(output Tensor, inputs []Tensor, op Op) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.reduceScatter(c, output, inputs, op))
}

func (g *Group) reduceScatter(c *call, output Tensor, inputs []Tensor, op Op) func() raw.DdpError {
	out, in, options := c.tensors(output), c.tensors(inputs...), op.options()
	return func() raw.DdpError {
		return raw.PG_reduce_scatter(g.handle, out, in, count(inputs), op.number, options, c.work)
	}
}

// ReduceScatterTensor is ReduceScatter on the equal parts of one input.
func (g *Group) ReduceScatterTensor(ctx context.Context, output, input Tensor, op Op) error {
	c := new(call)
	return g.block(ctx, c, g.reduceScatterTensor(c, output, input, op))
}

// StartReduceScatterTensor starts [Group.ReduceScatterTensor].
func (g *Group) StartReduceScatterTensor(output, input Tensor, op Op) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.reduceScatterTensor(c, output, input, op))
}

func (g *Group) reduceScatterTensor(c *call, output, input Tensor, op Op) func() raw.DdpError {
	out, in, options := c.tensors(output), c.tensors(input), op.options()
	return func() raw.DdpError {
		return raw.PG_reduce_scatter_tensor(g.handle, out, in, op.number, options, c.work)
	}
}

// AllToAll sends inputs[r] to rank r, and fills outputs[r] from it.
func (g *Group) AllToAll(ctx context.Context, outputs, inputs []Tensor) error {
	c := new(call)
	return g.block(ctx, c, g.allToAll(c, outputs, inputs))
}

// StartAllToAll starts [Group.AllToAll].
func (g *Group) StartAllToAll(outputs, inputs []Tensor) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allToAll(c, outputs, inputs))
}

func (g *Group) allToAll(c *call, outputs, inputs []Tensor) func() raw.DdpError {
	out, in := c.tensors(outputs...), c.tensors(inputs...)
	return func() raw.DdpError {
		return raw.PG_alltoall(g.handle, out, count(outputs), in, count(inputs), nil, c.work)
	}
}

// AllToAllSingle is AllToAll on tensors cut into so many rows a rank. Nil means equal parts.
func (g *Group) AllToAllSingle(ctx context.Context, output, input Tensor, outputRows, inputRows []int) error {
	c := new(call)
	return g.block(ctx, c, g.allToAllSingle(c, output, input, outputRows, inputRows))
}

// StartAllToAllSingle starts [Group.AllToAllSingle].
func (g *Group) StartAllToAllSingle(output, input Tensor, outputRows, inputRows []int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.allToAllSingle(c, output, input, outputRows, inputRows))
}

func (g *Group) allToAllSingle(c *call, output, input Tensor, outputRows, inputRows []int) func() raw.DdpError {
	out, in := c.tensors(output), c.tensors(input)
	return func() raw.DdpError {
		return raw.PG_alltoall_single(g.handle, out, in, first(toInt64s(outputRows)), count(outputRows),
			first(toInt64s(inputRows)), count(inputRows), nil, c.work)
	}
}

// Barrier waits until every rank has called it.
func (g *Group) Barrier(ctx context.Context) error {
	c := new(call)
	return g.block(ctx, c, g.barrier(c))
}

// StartBarrier starts [Group.Barrier].
func (g *Group) StartBarrier() (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.barrier(c))
}

func (g *Group) barrier(c *call) func() raw.DdpError {
	return func() raw.DdpError {
		return raw.PG_barrier(g.handle, nil, c.work)
	}
}

// Send sends the tensor, and waits until it has been received. Messages of one sender and tag
// arrive in order.
func (g *Group) Send(ctx context.Context, tensor Tensor, destination, tag int) error {
	c := new(call)
	return g.block(ctx, c, g.send(c, tensor, destination, tag))
}

// StartSend starts [Group.Send].
func (g *Group) StartSend(tensor Tensor, destination, tag int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.send(c, tensor, destination, tag))
}

func (g *Group) send(c *call, tensor Tensor, destination, tag int) func() raw.DdpError {
	c.message = &message{raw.PG_refuse_send, destination, tag}
	given := c.tensors(tensor)
	return func() raw.DdpError {
		return raw.PG_send(g.handle, given, int64(destination), int64(tag), nil, c.work)
	}
}

// Recv fills the tensor with a message from the source, which may be [AnySource], and returns the
// sender.
func (g *Group) Recv(ctx context.Context, tensor Tensor, source, tag int) (int, error) {
	c, sender := new(call), new(int64)
	err := g.block(ctx, c, g.recv(c, tensor, source, tag, sender))
	return int(*sender), err
}

// StartRecv starts [Group.Recv]. [Work.Source] gives the sender.
func (g *Group) StartRecv(tensor Tensor, source, tag int) (*Work, error) {
	c := newStartedCall()
	return g.start(c, g.recv(c, tensor, source, tag, nil))
}

func (g *Group) recv(c *call, tensor Tensor, source, tag int, sender *int64) func() raw.DdpError {
	c.message, c.isRecv = &message{raw.PG_refuse_recv, source, tag}, true
	given := c.tensors(tensor)
	return func() raw.DdpError {
		return raw.PG_recv(g.handle, given, int64(source), int64(tag), nil, sender, c.work)
	}
}
