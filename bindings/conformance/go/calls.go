package main

import (
	"context"
	"fmt"

	"ddpffi"
)

func (c command) op() ddpffi.Op {
	if c.text("op") == "premul" {
		return ddpffi.PremulSum(c.float("factor"))
	}
	return map[string]ddpffi.Op{
		"sum": ddpffi.Sum, "avg": ddpffi.Avg, "product": ddpffi.Product, "min": ddpffi.Min, "max": ddpffi.Max,
		"band": ddpffi.BitAnd, "bor": ddpffi.BitOr, "bxor": ddpffi.BitXor,
	}[c.text("op")]
}

func (c command) peer() int { return append(c.numbers("peer"), ddpffi.AnySource)[0] }

func block(ctx context.Context, g *ddpffi.Group, c command, out []ddpffi.Tensor) (sender any, err error) {
	in, op, root := tensorsOf(c.arrays("in")), c.op(), c.number("root")
	switch c.name {
	case "all_reduce":
		return "", g.AllReduce(ctx, out[0], op)
	case "all_reduce_coalesced":
		return "", g.AllReduceCoalesced(ctx, out, op)
	case "broadcast":
		return "", g.Broadcast(ctx, out[0], root)
	case "broadcast_coalesced":
		return "", g.BroadcastCoalesced(ctx, out, root)
	case "reduce":
		return "", g.Reduce(ctx, out[0], root, op)
	case "all_gather":
		return "", g.AllGather(ctx, out, in[0])
	case "all_gather_into_tensor":
		return "", g.AllGatherIntoTensor(ctx, out[0], in[0])
	case "gather":
		return "", g.Gather(ctx, out, in[0], root)
	case "scatter":
		return "", g.Scatter(ctx, out[0], in, root)
	case "reduce_scatter":
		return "", g.ReduceScatter(ctx, out[0], in, op)
	case "reduce_scatter_tensor":
		return "", g.ReduceScatterTensor(ctx, out[0], in[0], op)
	case "all_to_all":
		return "", g.AllToAll(ctx, out, in)
	case "all_to_all_single":
		return "", g.AllToAllSingle(ctx, out[0], in[0], c.numbers("out_rows"), c.numbers("in_rows"))
	case "barrier":
		return "", g.Barrier(ctx)
	case "send":
		return "", g.Send(ctx, in[0], c.peer(), c.number("tag"))
	case "recv":
		return g.Recv(ctx, out[0], c.peer(), c.number("tag"))
	}
	panic("unknown command " + c.name)
}

func start(g *ddpffi.Group, c command, out []ddpffi.Tensor) (*ddpffi.Work, error) {
	in, op, root := tensorsOf(c.arrays("in")), c.op(), c.number("root")
	switch c.name {
	case "all_reduce":
		return g.StartAllReduce(out[0], op)
	case "all_reduce_coalesced":
		return g.StartAllReduceCoalesced(out, op)
	case "broadcast":
		return g.StartBroadcast(out[0], root)
	case "broadcast_coalesced":
		return g.StartBroadcastCoalesced(out, root)
	case "reduce":
		return g.StartReduce(out[0], root, op)
	case "all_gather":
		return g.StartAllGather(out, in[0])
	case "all_gather_into_tensor":
		return g.StartAllGatherIntoTensor(out[0], in[0])
	case "gather":
		return g.StartGather(out, in[0], root)
	case "scatter":
		return g.StartScatter(out[0], in, root)
	case "reduce_scatter":
		return g.StartReduceScatter(out[0], in, op)
	case "reduce_scatter_tensor":
		return g.StartReduceScatterTensor(out[0], in[0], op)
	case "all_to_all":
		return g.StartAllToAll(out, in)
	case "all_to_all_single":
		return g.StartAllToAllSingle(out[0], in[0], c.numbers("out_rows"), c.numbers("in_rows"))
	case "barrier":
		return g.StartBarrier()
	case "send":
		return g.StartSend(in[0], c.peer(), c.number("tag"))
	case "recv":
		return g.StartRecv(out[0], c.peer(), c.number("tag"))
	}
	panic("unknown command " + c.name)
}

func startAll(ctx context.Context, g *ddpffi.Group, texts []string) (any, error) {
	var works []*ddpffi.Work
	var outputs [][]array
	for _, text := range texts {
		out := parse(text).arrays("out")
		work, err := start(g, parse(text), tensorsOf(out))
		if err != nil {
			return nil, err
		}
		works, outputs = append(works, work), append(outputs, out)
	}
	var words []string
	for i, work := range works {
		if err := work.Wait(ctx); err != nil {
			return nil, err
		}
		if words = append(words, show(outputs[i])); work.Source() >= 0 {
			words = append(words, fmt.Sprint(work.Source()))
		}
	}
	return show(words), nil
}
