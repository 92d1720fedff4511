// Softmax regression on the digits, or a network: one rank of a launched job, or all ranks as
// goroutines.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"
	"path/filepath"
	"sync"

	"ddpffi"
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

func softmax(scores []float32) (probabilities []float32, best int) {
	for c, score := range scores {
		if score > scores[best] {
			best = c
		}
	}
	probabilities = make([]float32, len(scores))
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

func predict(weights []float32, d *digit) (probabilities []float32, best int) {
	scores := make([]float32, classes)
	for c := range scores {
		for p, input := range &d.inputs {
			scores[c] += weights[c*row+p] * input
		}
	}
	return softmax(scores)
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

func train(ctx context.Context, group *ddpffi.Group, digits []digit, outputFolder string) error {
	weights := make([]float32, classes*row)
	for i := range weights {
		weights[i] = float32((i+group.Rank())%7) / 1024
	}
	if err := group.Broadcast(ctx, ddpffi.Of(weights), 0); err != nil {
		return err
	}
	for step := 0; step < steps; step++ {
		first := (step*group.Size() + group.Rank()) * batch % trainingDigits
		gradient := gradientOf(weights, digits[first:][:batch])
		if err := group.AllReduce(ctx, ddpffi.Of(gradient), ddpffi.Avg); err != nil {
			return err
		}
		for i, slope := range gradient {
			weights[i] -= learningRate * slope
		}
	}
	classify := func(d *digit) int {
		_, best := predict(weights, d)
		return best
	}
	return report(group, digits, classify, weights, outputFolder)
}

// report prints the accuracy on the test digits, and saves the weights.
func report(group *ddpffi.Group, digits []digit, classify func(*digit) int, weights []float32,
	outputFolder string) error {
	correct := 0.0
	for i := trainingDigits; i < allDigits; i++ {
		if classify(&digits[i]) == digits[i].label {
			correct++
		}
	}
	fmt.Printf("Go rank %d of %d on %s: accuracy %.1f%%\n",
		group.Rank(), group.Size(), group.Backend(), 100*correct/(allDigits-trainingDigits))
	var file bytes.Buffer
	if err := binary.Write(&file, binary.LittleEndian, weights); err != nil {
		return err
	}
	name := fmt.Sprintf("rank-%d.f32", group.Rank())
	return os.WriteFile(filepath.Join(outputFolder, name), file.Bytes(), 0o666)
}

func main() {
	log.SetFlags(0)
	goroutines := flag.Int("goroutines", 0, "run this many ranks in this process")
	asNetwork := flag.Bool("network", false, "train a network of two layers under a reducer")
	flag.Parse()
	if flag.NArg() != 2 && flag.NArg() != 3 || *goroutines < 0 {
		log.Fatalf("usage: %s [-goroutines N] [-network] DIGITS OUTPUT_FOLDER [BACKEND]", os.Args[0])
	}
	digits, err := readDigits(flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	trainer := train
	if *asNetwork {
		trainer = trainNetwork
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	options := &ddpffi.GroupOptions{Backend: flag.Arg(2)}
	runRank := func(group *ddpffi.Group, err error) {
		if err == nil {
			defer group.Close()
			err = trainer(ctx, group, digits, flag.Arg(1))
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	if *goroutines == 0 {
		runRank(ddpffi.GroupFromEnv(ctx, options))
		return
	}

	store, err := ddpffi.NewHashStore(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	var ranks sync.WaitGroup
	for rank := 0; rank < *goroutines; rank++ {
		ranks.Add(1)
		go func(rank int) {
			defer ranks.Done()
			runRank(ddpffi.NewGroup(ctx, store, rank, *goroutines, options))
		}(rank)
	}
	ranks.Wait()
}
