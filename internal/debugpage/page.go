// Package debugpage keeps and serves the page that shows an operator which policy is in force, and what it is doing.
//
// Observers feed a small record for each dependency (dependency.go). A request for the page copies those records
// into a report (report.go), marks what needs attention (attention.go), and writes it as HTML or JSON (serve.go).
// docs/debug-page.md describes the result.
package debugpage

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/retrybudget/retrybudget/policy"
)

// A Page is the [net/http.Handler] of the debug page. It is safe for concurrent use. Make one with [New].
type Page struct {
	serverLayers *layers

	// mu guards the fields below. No call ever takes it, since each observer holds its own dependency.
	mu           sync.Mutex
	file         *loadedFile
	refusal      *refusalReport
	dependencies map[string]*dependency
}

// A File is one version of the policy file.
type File struct {
	// LimitsPath is "" if there is no limits file.
	Path, LimitsPath string
	// Data is the file's content. The page keeps only its hash.
	Data           []byte
	ServerObserves bool
	// Dependencies names those in the file, in the order in which the page shows them.
	Dependencies []string
}

// A loadedFile is what the page keeps of a File. It never changes, so a report can read it without a lock.
type loadedFile struct {
	path, limitsPath, hash string
	at                     time.Time
	serverObserves         bool
	dependencies           []string
}

// New returns a page with no policy and no dependencies.
func New() *Page {
	return &Page{serverLayers: newLayers(), dependencies: make(map[string]*dependency)}
}

// Loaded says that f has just come into force, so call it after updating the Retriers. It clears the last refusal,
// and restarts the counts of each dependency whose budgets have changed. A registered dependency that f lacks is
// marked as no longer in the file.
func (p *Page) Loaded(f File) {
	hash := sha256.Sum256(f.Data)
	file := &loadedFile{
		path: printable(f.Path), limitsPath: printable(f.LimitsPath), hash: hex.EncodeToString(hash[:]), at: time.Now(),
		serverObserves: f.ServerObserves, dependencies: slices.Clone(f.Dependencies),
	}
	p.mu.Lock()
	p.file, p.refusal = file, nil
	all := slices.Collect(maps.Values(p.dependencies))
	p.mu.Unlock()
	for _, d := range all {
		d.restartIfChanged()
	}
}

// Refused says that the file's latest version was refused, which leaves the one before it in force.
// A nil error clears the refusal.
func (p *Page) Refused(err error) {
	var refusal *refusalReport
	if err != nil {
		refusal = &refusalReport{At: time.Now().UTC(), Error: printableLines(err.Error())}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusal = refusal
}

// Observer registers a dependency, and returns the observer for its Retrier. Observers of one name share their counts.
func (p *Page) Observer(dependency string) policy.Observer {
	d := p.register(dependency)
	return policy.Observer{
		OnAttempt:     func(_ context.Context, r policy.Record) { d.noteAttempt(&r) },
		OnCall:        func(_ context.Context, r policy.Record) { d.noteCall(&r) },
		OnObserved:    func(_ context.Context, o policy.Observation) { d.noteObservation(o) },
		OnReplica:     func(_ context.Context, c policy.ReplicaChange) { d.noteReplica(c) },
		OnDependency:  func(_ context.Context, c policy.DependencyChange) { d.noteOutage(c) },
		OnSecondLayer: d.layers.note,
		OnPolicy:      func(policy.Switches) { d.restartIfChanged() },
	}
}

// Attach tells the page where to read a dependency's present state. r has the policy in force, and allowance says
// how full the allowance is, from 0 to 1. The page holds no lock while it calls allowance.
func (p *Page) Attach(dependency string, r *policy.Retrier, allowance func() float64) {
	p.register(dependency).attach(r, allowance)
}

// ServerObserver returns the observer for the service's own servers, which tell it of the retry layers above them.
func (p *Page) ServerObserver() policy.Observer {
	return policy.Observer{OnSecondLayer: p.serverLayers.note}
}

func (p *Page) register(name string) *dependency {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dependencies[name] == nil {
		p.dependencies[name] = newDependency()
	}
	return p.dependencies[name]
}
