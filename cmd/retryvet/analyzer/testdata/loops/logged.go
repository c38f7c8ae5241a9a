package loops

import (
	"fmt"
	"log"
	"log/slog"
)

func pingAndLog(n int) error {
	log.Printf("turn %d", n+1)
	slog.Info("ping", slog.Int("turn", n))
	return ping()
}

func checkShard(n int) error {
	log.Print(n)
	return check(fmt.Sprint("shard", n))
}

func passesItsCounter() {
	for i := 0; pingAndLog(i) != nil; i++ { // want `loop:`
	}

	for i := 0; checkShard(i) != nil; i++ {
	}
}
