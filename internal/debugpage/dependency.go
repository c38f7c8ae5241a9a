package debugpage

import (
	"reflect"
	"sync"
	"time"

	"github.com/retrybudget/retrybudget/policy"
)

// The most methods and replicas that the page keeps for one dependency. A method takes about 6 KB.
const (
	maxMethods  = 200
	maxReplicas = 100
)

// A dependency is what the page knows of the calls to one dependency. It is safe for concurrent use.
type dependency struct {
	registered time.Time
	layers     *layers

	// mu guards the fields below. Every call takes it, so it is held only to update or copy a small part of them.
	mu        sync.Mutex
	retrier   *policy.Retrier
	allowance func() float64
	// counts covers every method, evicted ones too. It began at countsSince, when budgets came into force.
	counts      counts
	countsSince time.Time
	budgets     []policy.Budget
	methods     table[method]
	replicas    table[replica]
	outage      outage
}

type replica struct {
	setAside bool
	recent   window[replicaMinute]
}

type replicaMinute struct{ attempts, failures uint64 }

type outage struct {
	// open is the number of circuit breakers that are open. An HTTP transport has one for each host. It can be
	// negative for a moment, since the calls that notice an outage's start and its end may report in either order.
	open  int
	since time.Time
	// last is the latest outage that is over, or nil. It is replaced and never changed.
	last *outageReport
}

func newDependency() *dependency {
	now := time.Now()
	return &dependency{
		registered: now, countsSince: now, layers: newLayers(),
		methods: newTable[method](maxMethods), replicas: newTable[replica](maxReplicas),
	}
}

func (d *dependency) minuteOf(now time.Time) minute {
	return minute(now.Sub(d.registered) / time.Minute)
}

func (d *dependency) attach(r *policy.Retrier, allowance func() float64) {
	d.mu.Lock()
	d.retrier, d.allowance = r, allowance
	d.mu.Unlock()
	d.restartIfChanged()
}

// restartIfChanged sets the counts to zero if the budgets have changed, since they would then describe a policy that
// is gone. An edit to some other dependency leaves them alone, or it would wipe out days of observing.
// Latencies describe the server and not the policy, so they stay.
func (d *dependency) restartIfChanged() {
	d.mu.Lock()
	defer d.mu.Unlock()
	before := d.budgets
	if d.budgets = d.retrier.Budgets(); before == nil || reflect.DeepEqual(before, d.budgets) {
		return
	}
	d.counts, d.countsSince = counts{}, time.Now()
	for _, r := range d.methods.rows {
		r.value.counts = counts{}
	}
}

func (d *dependency) noteAttempt(r *policy.Record) {
	if r.Skipped {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	// The clock is read under the lock, so that no window is ever taken back to an earlier minute.
	now := time.Now()
	present, succeeded := d.minuteOf(now), r.Outcome == policy.OutcomeOK

	m := d.methods.use(r.Method, now)
	m.proven = m.proven || succeeded
	m.value.noteAttempt(r, present)
	if r.Peer == "" {
		return
	}
	peer := d.replicas.use(r.Peer, now)
	peer.proven = peer.proven || succeeded
	tally := peer.value.recent.at(present)
	tally.attempts++
	if r.Outcome == policy.OutcomeFailed {
		tally.failures++
	}
}

func (d *dependency) noteCall(r *policy.Record) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	d.counts.addCall(r.Outcome)
	d.methods.use(r.Method, now).value.noteCall(r, d.minuteOf(now))
}

func (d *dependency) noteObservation(o policy.Observation) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.counts.addObservation(o.Change)
	d.methods.use(o.Method, time.Now()).value.counts.addObservation(o.Change)
}

func (d *dependency) noteReplica(c policy.ReplicaChange) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.replicas.use(c.Peer, time.Now())
	r.proven, r.value.setAside = true, c.SetAside
}

func (d *dependency) noteOutage(c policy.DependencyChange) {
	d.mu.Lock()
	defer d.mu.Unlock()
	o := &d.outage
	if !c.Down {
		o.open--
		o.last = &outageReport{EndedAt: time.Now().UTC(), Duration: millis(c.DownFor)}
	} else if o.open++; o.open == 1 {
		o.since = time.Now()
	}
}
