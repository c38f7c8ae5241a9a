package debugpage

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/retrybudget/retrybudget/policy"
)

// maxLayers is more than there are kinds of layer. It only guards against an observer that is fed by hand.
const maxLayers = 16

// layers holds the other retry layers that one dependency's clients, or the servers, have found.
// It is safe for concurrent use.
type layers struct {
	mu    sync.Mutex
	found table[layerReport]
}

func newLayers() *layers { return &layers{found: newTable[layerReport](maxLayers)} }

// note keeps the latest sighting of each layer, since every client and server reports its own.
func (l *layers) note(_ context.Context, layer policy.SecondLayer) {
	now := time.Now()
	found := layerReport{
		Name: printable(layer.Name), Method: printable(layer.Method), Advice: printable(layer.Advice), FoundAt: now.UTC(),
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.found.use(layer.Name, now).value = found
}

func (l *layers) report() []layerReport {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := make([]layerReport, 0, len(l.found.rows))
	for _, r := range l.found.rows {
		all = append(all, r.value)
	}
	slices.SortFunc(all, func(a, b layerReport) int { return cmp.Compare(a.Name, b.Name) })
	return all
}
