package rig

import "sync"

// InParallel calls f with each number from 0 to n-1, each in its own goroutine, and waits for them all.
func InParallel(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}
