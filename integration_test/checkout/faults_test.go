//go:build unix

package checkout_test

import (
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var seed = flag.Uint64("seed", 1, "chooses the order, the victims and the lengths of the faults")

const (
	// lease is that of the example.
	lease          = 2 * time.Second
	ordersPerFault = 50
	mostInFlight   = 3 * ordersPerFault
)

type faultKind string

const (
	kill   faultKind = "kill"
	freeze faultKind = "freeze"
)

type fault struct {
	kind    faultKind
	service service
}

// A share is how many times a run has one fault.
type share struct {
	fault
	times int
}

// orderThroughFaults places a batch of orders for each fault, and strikes when part of that batch has been answered.
// Pacing the faults by the orders gives a slow machine the same faults as a fast one, each with work in flight.
func orderThroughFaults(t *testing.T, s shop, mix []share) []*order {
	t.Helper()
	dice := rand.New(rand.NewPCG(*seed, 0))
	var faults []fault
	for _, part := range mix {
		faults = append(faults, slices.Repeat([]fault{part.fault}, part.times)...)
	}
	dice.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })

	var (
		buyers   = newCustomers(t, s.replicas[front][0], s.replicas[front][1])
		orders   []*order
		placing  sync.WaitGroup
		inFlight = make(chan struct{}, mostInFlight)
		struck   = map[faultKind]int{}
		began    = time.Now()
	)
	defer placing.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()

	for _, f := range faults {
		victim := s.replicas[f.service][dice.IntN(2)]
		victim.recovering.Wait()
		for range ordersPerFault {
			inFlight <- struct{}{}
		}
		answered := make(chan struct{}, ordersPerFault)
		for range ordersPerFault {
			o := newOrder(address)
			orders = append(orders, o)
			placing.Go(func() {
				buyers.doubleClick(ctx, o)
				answered <- struct{}{}
				<-inFlight
			})
		}
		for range 1 + dice.IntN(ordersPerFault/5) {
			<-answered
		}
		require.False(t, buyers.gaveUp.Load(), "an order stayed in doubt for %v", patience)

		delay := 100*time.Millisecond + time.Duration(dice.Int64N(int64(500*time.Millisecond)))
		switch f.kind {
		case kill:
			require.NoError(t, victim.kill())
			victim.recoverAfter(t, delay, victim.start)
		case freeze:
			require.NoError(t, victim.freeze())
			victim.recoverAfter(t, lease+delay, victim.thaw)
		}
		struck[f.kind]++
	}
	placing.Wait()

	// A server that thaws may still try to finish its orders, so the last look at them comes after that.
	for _, pair := range s.replicas {
		pair[0].recovering.Wait()
		pair[1].recovering.Wait()
	}
	for batch := range slices.Chunk(orders, ordersPerFault) {
		for i, o := range batch {
			if o.answers[0].status != 0 {
				placing.Go(func() { o.answers[2] = buyers.insist(ctx, o, i) })
			}
		}
		placing.Wait()
	}
	t.Logf("seed %d: %d orders, %d kills and %d freezes in %v; %d pages in doubt, %d submissions cut off, %d orders rerun",
		*seed, len(orders), struck[kill], struck[freeze], time.Since(began).Round(time.Second),
		buyers.inDoubt.Load(), buyers.cutOff.Load(), s.reruns(t))
	return orders
}
