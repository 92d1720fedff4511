// One rank of run.py, in Go. Its context can be cancelled, which is the costlier case.
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"ddpffi"
)

func main() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	group, err := ddpffi.GroupFromEnv(ctx, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	values := make([]float32, 256)
	for batch := 0; batch < 100; batch++ {
		start := time.Now()
		for call := 0; call < 2000; call++ {
			if err := group.AllReduce(ctx, ddpffi.Of(values), ddpffi.Sum); err != nil {
				log.Fatal(err)
			}
		}
		fmt.Println(time.Since(start).Seconds() / 2000)
	}
}
