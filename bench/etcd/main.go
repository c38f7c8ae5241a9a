//go:build unix

// Etcd measures retrybudget against a real three-member etcd on loopback. It needs the program etcd on the PATH.
// With no argument it stops a follower under reads. With the argument "watch" it kills members under a watch.
package main

import (
	"log"
	"os"
	"slices"
)

func main() {
	run := compareReads
	if slices.Equal(os.Args[1:], []string{"watch"}) {
		run = watchThroughKills
	} else if len(os.Args) > 1 {
		log.Fatal("usage: etcd [watch]")
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}
