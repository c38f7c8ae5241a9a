package stall

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func noKey() bool { return false }

// begin starts n requests whose callers wait for a second.
func begin(t *testing.T, d *Detector, n int, a Arrival) (requests []*Request) {
	a.Timeout = time.Second
	for range n {
		ctx, cancel := context.WithTimeout(t.Context(), a.Timeout)
		t.Cleanup(cancel)
		r := new(Request)
		require.True(t, d.Begin(ctx, r, a, noKey))
		requests = append(requests, r)
	}
	return requests
}

func end(requests []*Request, answered bool) {
	for _, r := range requests {
		r.End(answered)
	}
}

// refuses asks with a retry that fails if it is run, so that asking does not end a stall.
func refuses(t *testing.T, d *Detector, stream bool) bool {
	r := new(Request)
	if !d.Begin(t.Context(), r, Arrival{IsRetry: true, Stream: stream}, noKey) {
		return true
	}
	r.End(false)
	return false
}

func TestWhenAServerIsStalled(t *testing.T) {
	for name, c := range map[string]struct {
		requests int
		arrival  Arrival
		// then runs once the callers have left.
		then func(*testing.T, *Detector, []*Request)
		want bool
	}{
		"five requests that outlive their callers stall it": {5, Arrival{}, nil, true},
		"four do not stall it":                              {4, Arrival{}, nil, false},
		"streams do not stall it":                           {9, Arrival{Stream: true}, nil, false},
		"health checks do not stall it":                     {9, Arrival{Method: "/grpc.health.v1.Health/Check"}, nil, false},
		"it stays stalled while one request is in hand":     {5, Arrival{}, func(_ *testing.T, _ *Detector, all []*Request) { end(all[1:], false) }, true},
		"it is not stalled once it is idle":                 {5, Arrival{}, func(_ *testing.T, _ *Detector, all []*Request) { end(all, false) }, false},
		"new work does not revive a stall after it has been idle": {5, Arrival{}, func(t *testing.T, d *Detector, all []*Request) {
			end(all, false)
			begin(t, d, 1, Arrival{})
		}, false},
		"an answer in time ends the stall": {5, Arrival{}, func(t *testing.T, d *Detector, _ []*Request) { end(begin(t, d, 1, Arrival{}), true) }, false},
		"writes whose replies can be collected do not stall it yet": {5, Arrival{}, func(_ *testing.T, _ *Detector, all []*Request) {
			for _, r := range all {
				r.NoteCollectable()
			}
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d := new(Detector)
				requests := begin(t, d, c.requests, c.arrival)
				time.Sleep(2 * time.Second)
				if c.then != nil {
					c.then(t, d, requests)
				}
				assert.Equal(t, c.want, refuses(t, d, false))
			})
		})
	}
}

func TestAStallRefusesStreamsOnlyForItsFirstMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := new(Detector)
		begin(t, d, 5, Arrival{})
		time.Sleep(2 * time.Second)
		assert.True(t, refuses(t, d, true))
		time.Sleep(forgetAfter)
		assert.False(t, refuses(t, d, true))
		assert.True(t, refuses(t, d, false))
	})
}
