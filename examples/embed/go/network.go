package main

import (
	"context"
	"math"

	"ddpffi"
)

const hiddenUnits, networkRate = 32, 0.5

type parameter struct {
	name            string
	value, gradient []float32
}

func newParameter(name string, count int) *parameter {
	return &parameter{name, make([]float32, count), make([]float32, count)}
}

// A layer's weight has a row for each output.
type layer struct{ weight, bias *parameter }

func newLayer(name string, inputs, outputs int) layer {
	return layer{
		newParameter(name+".weight", outputs*inputs),
		newParameter(name+".bias", outputs),
	}
}

func (l layer) apply(input []float32) []float32 {
	output := append([]float32(nil), l.bias.value...)
	for o := range output {
		for i, x := range input {
			output[o] += l.weight.value[o*len(input)+i] * x
		}
	}
	return output
}

// addGradient adds one digit's share to the gradients.
func (l layer) addGradient(input, slope []float32) {
	for o, factor := range slope {
		for i, x := range input {
			l.weight.gradient[o*len(input)+i] += factor * x
		}
		l.bias.gradient[o] += factor
	}
}

type network struct{ hidden, output layer }

func (n network) forward(d *digit) (hidden, probabilities []float32, best int) {
	hidden = n.hidden.apply(d.inputs[:pixels])
	for h, sum := range hidden {
		hidden[h] = float32(math.Tanh(float64(sum)))
	}
	probabilities, best = softmax(n.output.apply(hidden))
	return hidden, probabilities, best
}

// backward marks each layer's gradients as soon as it has finished them.
func (n network) backward(digits []digit, reducer *ddpffi.Reducer) error {
	hiddenSlopes := make([][hiddenUnits]float32, len(digits))
	for d := range digits {
		hidden, slope, _ := n.forward(&digits[d])
		slope[digits[d].label]--
		for c := range slope {
			slope[c] /= batch
			for h, x := range hidden {
				hiddenSlopes[d][h] += slope[c] * n.output.weight.value[c*hiddenUnits+h] * (1 - x*x)
			}
		}
		n.output.addGradient(hidden, slope)
	}
	if err := reducer.MarkReady(n.output.bias.name, n.output.weight.name); err != nil {
		return err
	}
	for d := range digits {
		n.hidden.addGradient(digits[d].inputs[:pixels], hiddenSlopes[d][:])
	}
	return reducer.MarkReady(n.hidden.bias.name, n.hidden.weight.name)
}

// trainNetwork trains a network of two layers under a reducer.
func trainNetwork(ctx context.Context, group *ddpffi.Group, digits []digit, outputFolder string) error {
	n := network{newLayer("hidden", pixels, hiddenUnits), newLayer("output", hiddenUnits, classes)}
	parameters := []*parameter{n.hidden.weight, n.hidden.bias, n.output.weight, n.output.bias}
	var model []ddpffi.Parameter
	place := 0
	for _, p := range parameters {
		model = append(model, ddpffi.Parameter{Name: p.name, Value: ddpffi.Of(p.value), Gradient: ddpffi.Of(p.gradient)})
		for i := range p.value {
			p.value[i] = float32((place*place+group.Rank())%1009-504) / 4096
			place++
		}
	}
	reducer, err := ddpffi.NewReducer(model, nil)
	if err != nil {
		return err
	}
	defer reducer.Close()
	if err := reducer.Attach(ctx, group); err != nil {
		return err
	}

	for step := 0; step < steps; step++ {
		first := (step*group.Size() + group.Rank()) * batch % trainingDigits
		if err := n.backward(digits[first:][:batch], reducer); err != nil {
			return err
		}
		if err := reducer.Sync(ctx); err != nil {
			return err
		}
		for _, p := range parameters {
			for i, slope := range p.gradient {
				p.value[i] -= networkRate * slope
				p.gradient[i] = 0
			}
		}
	}

	var weights []float32
	for _, p := range parameters {
		weights = append(weights, p.value...)
	}
	classify := func(d *digit) int {
		_, _, best := n.forward(d)
		return best
	}
	return report(group, digits, classify, weights, outputFolder)
}
