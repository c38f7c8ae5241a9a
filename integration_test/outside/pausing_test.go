package outside

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
)

// The runbook says that a pause still lets about one probe through in each BaseDelay, however long the pause is. So it
// sheds load only if the dependency hangs, or if each process calls more often than that.
func TestWhenAPauseShedsLoad(t *testing.T) {
	for name, c := range map[string]struct {
		server    handler
		perSecond int
		baseDelay time.Duration
		share     float64
	}{
		"quick errors, 4 calls a second":                   {erring, 4, 100 * time.Millisecond, 1},
		"quick errors, 40 calls a second":                  {erring, 40, 100 * time.Millisecond, 0.26},
		"quick errors, 4 calls a second, a long back-off":  {erring, 4, time.Second, 0.27},
		"a hang, 4 calls a second":                         {hanging, 4, 100 * time.Millisecond, 0.20},
		"quick errors, 40 calls a second, a long back-off": {erring, 40, time.Second, 0.04},
		"a hang, 40 calls a second":                        {hanging, 40, 100 * time.Millisecond, 0.06},
	} {
		for _, pause := range []time.Duration{300 * time.Millisecond, 3 * time.Second} {
			rig.Bubble(t, name+", a pause of "+pause.String(), func(t *testing.T) {
				var arrivals atomic.Int64
				server := rig.Serve(t, &rig.Service{OnGet: rig.OnGet(func(ctx context.Context) error {
					arrivals.Add(1)
					return c.server(ctx, request{outage: true})
				})})
				b := budgetFor("ledger", "")
				b.RetriesOff, b.MaxPause, b.BaseDelay = true, pause, c.baseDelay
				client := server.Client(t, wiring.NewClient(t, b).DialOptions()...)

				var calls sync.WaitGroup
				for range 60 * c.perSecond {
					calls.Go(func() { assert.Error(t, get(t.Context(), client)) })
					time.Sleep(time.Second / time.Duration(c.perSecond))
				}
				calls.Wait()
				assert.InDelta(t, c.share, float64(arrivals.Load())/float64(60*c.perSecond), 0.03)
			})
		}
	}
}
