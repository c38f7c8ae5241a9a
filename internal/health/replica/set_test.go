package replica

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/health"
)

func TestAHealthyReplicaNeedsNoSharedLock(t *testing.T) {
	set := NewSet(nil)
	to := set.Add("a")
	set.mu.Lock()
	defer set.mu.Unlock()

	done := make(chan struct{})
	go func() {
		defer close(done)
		route := &Route{Directions: Directions{Probing: Willing}}
		assert.False(t, route.TryProbe(to) || to.HasSiblings())
		assert.Equal(t, Best, route.Rank(to))
		route.GoTo(to)
		route.End(health.Succeeded)
		assert.Empty(t, route.TakeChanges())
	}()
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Error("a pick or a success waited for the Set's lock")
	}
}
