// Softmax regression on the digits: one rank of a launched job, or all ranks as goroutines.
package main

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"
	"sync"

	"example.com/train/ddpffi"
)

const (
	pixels, classes           = 784, 10
	allDigits, trainingDigits = 5000, 4000
	steps, batch              = 80, 25
	learningRate              = 0.25
	row                       = pixels + 1 // A class's weights, and then its bias.
)

type digit struct {
	label  int
	inputs [row]float32
}

func readDigits(path string) ([]digit, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	digits := make([]digit, allDigits)
	for i := range digits {
		if len(data) != allDigits*row || data[i*row] >= classes {
			return nil, fmt.Errorf("%s: truncated, or not a file of %d digits", path, allDigits)
		}
		digits[i].label = int(data[i*row])
		for p, pixel := range data[i*row+1:][:pixels] {
			digits[i].inputs[p] = float32(pixel) / 255
		}
		digits[i].inputs[pixels] = 1
	}
	return digits, nil
}

func predict(weights []float32, d *digit) (probabilities [classes]float32, best int) {
	var scores [classes]float32
	for c := range scores {
		for p, input := range &d.inputs {
			scores[c] += weights[c*row+p] * input
		}
		if scores[c] > scores[best] {
			best = c
		}
	}
	var total float32
	for c, score := range scores {
		probabilities[c] = float32(math.Exp(float64(score - scores[best])))
		total += probabilities[c]
	}
	for c := range probabilities {
		probabilities[c] /= total
	}
	return probabilities, best
}

func gradientOf(weights []float32, digits []digit) []float32 {
	gradient := make([]float32, len(weights))
	for i := range digits {
		residuals, _ := predict(weights, &digits[i])
		residuals[digits[i].label]--
		for c, residual := range residuals {
			for p, input := range &digits[i].inputs {
				gradient[c*row+p] += residual * input / batch
			}
		}
	}
	return gradient
}

func train(group *ddpffi.Group, digits []digit, outputFolder string) error {
	weights := make([]float32, classes*row)
	for i := range weights {
		weights[i] = float32((i+group.Rank)%7) / 1024
	}
	if err := group.Broadcast(weights, 0); err != nil {
		return err
	}
	for step := 0; step < steps; step++ {
		first := (step*group.Size + group.Rank) * batch % trainingDigits
		gradient := gradientOf(weights, digits[first:][:batch])
		if err := group.AllReduce(gradient, ddpffi.Avg); err != nil {
			return err
		}
		for i, slope := range gradient {
			weights[i] -= learningRate * slope
		}
	}

	correct := 0.0
	for i := trainingDigits; i < allDigits; i++ {
		if _, best := predict(weights, &digits[i]); best == digits[i].label {
			correct++
		}
	}
	fmt.Printf("Go rank %d of %d on %s: accuracy %.1f%%\n",
		group.Rank, group.Size, group.Backend, 100*correct/(allDigits-trainingDigits))
	var file bytes.Buffer
	if err := binary.Write(&file, binary.LittleEndian, weights); err != nil {
		return err
	}
	name := fmt.Sprintf("rank-%d.f32", group.Rank)
	return os.WriteFile(filepath.Join(outputFolder, name), file.Bytes(), 0o666)
}

func main() {
	log.SetFlags(0)
	goroutines := flag.Int("goroutines", 0, "run this many ranks in this process")
	flag.Parse()
	if flag.NArg() != 2 && flag.NArg() != 3 || *goroutines < 0 {
		log.Fatalf("usage: %s [-goroutines N] DIGITS OUTPUT_FOLDER [BACKEND]", os.Args[0])
	}
	digits, err := readDigits(flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	runRank := func(group *ddpffi.Group, err error) {
		if err == nil {
			defer group.Close()
			err = train(group, digits, flag.Arg(1))
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	if *goroutines == 0 {
		runRank(ddpffi.GroupFromEnv(flag.Arg(2)))
		return
	}

	store, err := ddpffi.NewHashStore()
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	var ranks sync.WaitGroup
	for rank := 0; rank < *goroutines; rank++ {
		ranks.Add(1)
		go func(rank int) {
			defer ranks.Done()
			runRank(ddpffi.NewGroup(store, rank, *goroutines, flag.Arg(2)))
		}(rank)
	}
	ranks.Wait()
}
