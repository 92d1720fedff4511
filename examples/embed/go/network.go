package main

import (
	"math"

	"example.com/train/ddpffi"
)

const hiddenUnits, networkRate = 32, 0.5

// A layer's weight has a row for each output.
type layer struct{ weight, bias *ddpffi.Parameter }

func newLayer(name string, inputs, outputs int) layer {
	return layer{
		ddpffi.NewParameter(name+".weight", outputs*inputs),
		ddpffi.NewParameter(name+".bias", outputs),
	}
}

func (l layer) apply(input []float32) []float32 {
	output := append([]float32(nil), l.bias.Value...)
	for o := range output {
		for i, x := range input {
			output[o] += l.weight.Value[o*len(input)+i] * x
		}
	}
	return output
}

// addGradient adds one digit's share to the gradients.
func (l layer) addGradient(input, slope []float32) {
	for o, factor := range slope {
		for i, x := range input {
			l.weight.Gradient[o*len(input)+i] += factor * x
		}
		l.bias.Gradient[o] += factor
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
				hiddenSlopes[d][h] += slope[c] * n.output.weight.Value[c*hiddenUnits+h] * (1 - x*x)
			}
		}
		n.output.addGradient(hidden, slope)
	}
	if err := reducer.MarkReady(n.output.bias, n.output.weight); err != nil {
		return err
	}
	for d := range digits {
		n.hidden.addGradient(digits[d].inputs[:pixels], hiddenSlopes[d][:])
	}
	return reducer.MarkReady(n.hidden.bias, n.hidden.weight)
}

// trainNetwork trains a network of two layers under a reducer.
func trainNetwork(group *ddpffi.Group, digits []digit, outputFolder string) error {
	n := network{newLayer("hidden", pixels, hiddenUnits), newLayer("output", hiddenUnits, classes)}
	parameters := []*ddpffi.Parameter{n.hidden.weight, n.hidden.bias, n.output.weight, n.output.bias}
	place := 0
	for _, p := range parameters {
		defer p.Free()
		for i := range p.Value {
			p.Value[i] = float32((place*place+group.Rank)%1009-504) / 4096
			place++
		}
	}
	reducer, err := ddpffi.NewReducer(group, parameters)
	if err != nil {
		return err
	}
	defer reducer.Close()

	for step := 0; step < steps; step++ {
		first := (step*group.Size + group.Rank) * batch % trainingDigits
		if err := n.backward(digits[first:][:batch], reducer); err != nil {
			return err
		}
		if err := reducer.Sync(); err != nil {
			return err
		}
		for _, p := range parameters {
			for i, slope := range p.Gradient {
				p.Value[i] -= networkRate * slope
				p.Gradient[i] = 0
			}
		}
	}

	var weights []float32
	for _, p := range parameters {
		weights = append(weights, p.Value...)
	}
	classify := func(d *digit) int {
		_, _, best := n.forward(d)
		return best
	}
	return report(group, digits, classify, weights, outputFolder)
}
