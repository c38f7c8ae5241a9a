package policy

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/health/peers"
	"github.com/retrybudget/retrybudget/internal/loglimit"
)

// A Retrier makes the decisions for one dependency: it holds the policy, the allowance that all its
// calls share, and the log. Make one for each dependency and keep it. It is safe for concurrent use.
//
// A Retrier is also a [Policy]. Give it to interceptor.New, and gRPC calls and [Retrier.Do] draw on one allowance.
type Retrier struct {
	*dependency
	// gate is the circuit breaker. It too is shared, except by the Retriers for the further hosts of an HTTP transport.
	gate *pause.Gate

	logger        *slog.Logger
	logLimit      *loglimit.Limiter
	warned        *warnings
	recent        *recent
	observers     []Observer
	classifier    func(err error, retryable bool) bool
	correlationID func(context.Context) string
	wantsCheck    bool
}

// A dependency is what a Retrier shares with the Retriers that are built on it.
type dependency struct {
	set       atomic.Pointer[Set]
	allowance allowance.Pair
	refusals  allowance.Causes
	peers     peers.Tracker
	strain    *health.Strain
	ceiling   int
	// updating makes an Update change the set and the allowance's settings together.
	updating sync.Mutex
	// onPolicy holds the OnPolicy of every Retrier that shares the policy, since an Update of any reaches all.
	// updating guards it.
	onPolicy []func(Switches)
	// checksMethods is set once any of the Retriers has been given WithMethodCheck.
	checksMethods atomic.Bool
}

// An Option configures a [Retrier].
type Option interface{ apply(*Retrier) }

type option func(*Retrier)

func (o option) apply(r *Retrier) { o(r) }

// WithLogger sends the decision log to logger. The default, and nil, is whatever slog.Default
// returns at the time.
func WithLogger(logger *slog.Logger) Option {
	return option(func(r *Retrier) {
		// Another log gets a limit of its own.
		if r.logger = logger; r.logLimit != nil {
			r.logLimit = new(loglimit.Limiter)
		}
	})
}

// WithoutLogLimit logs every decision. By default each of the levels Info, Warn and Error gets 50 lines at once
// and then 10 a second, with a line each second that counts the rest. Observers always get every decision.
func WithoutLogLimit() Option { return option(func(r *Retrier) { r.logLimit = nil }) }

// WithObserver adds an observer.
func WithObserver(o Observer) Option {
	return option(func(r *Retrier) { r.observers = append(r.observers, o) })
}

// WithClassifier gives classify the last word on whether an error is retryable. It gets the full
// error and the answer that would stand without it, once for each attempt whose failure needs a decision.
// Safety, pushback and the budget still apply.
func WithClassifier(classify func(err error, retryable bool) bool) Option {
	return option(func(r *Retrier) { r.classifier = classify })
}

// WithCorrelationID takes the records' correlation id from the call's context. If id returns "",
// it is x-correlation-id or x-request-id from the gRPC metadata, or else random.
func WithCorrelationID(id func(context.Context) string) Option {
	return option(func(r *Retrier) { r.correlationID = id })
}

// WithMethodCheck refuses a rule that matches no method of its service, if the program has that service's
// protobuf descriptor. A misspelt method would otherwise lose its Safety unnoticed. The check holds for every
// later Update of the policy, through any Retrier that shares it. interceptor.New always asks for it.
func WithMethodCheck() Option { return option(func(r *Retrier) { r.wantsCheck = true }) }

// NewRetrier checks p and returns a Retrier with a full allowance. It reads the environment variable
// RETRYBUDGET_MAX_ATTEMPTS, the operator's ceiling on every budget's attempts.
//
// If p is itself a Retrier, the two share one policy, allowance and ceiling, so an Update of either reaches
// both. The new one starts with the options of p, and opts apply to it alone: an observer is added, and a
// logger or a hook replaces that of p.
func NewRetrier(p Policy, opts ...Option) (*Retrier, error) {
	r, err := retrierFor(p)
	if err != nil {
		return nil, err
	}
	inherited := len(r.observers)
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("an Option is nil")
		}
		o.apply(r)
	}
	if r.wantsCheck {
		if err := checkMethods(r.Budgets()); err != nil {
			return nil, err
		}
		r.checksMethods.Store(true)
	}
	r.subscribe(r.observers[inherited:])
	return r, nil
}

func (d *dependency) subscribe(observers []Observer) {
	for _, o := range observers {
		if o.OnPolicy != nil {
			d.updating.Lock()
			d.onPolicy = append(d.onPolicy, o.OnPolicy)
			o.OnPolicy(d.set.Load().switches())
			d.updating.Unlock()
		}
	}
}

func retrierFor(p Policy) (*Retrier, error) {
	if base, ok := p.(*Retrier); ok && base != nil && base.dependency != nil {
		r := *base
		r.observers, r.recent = base.Observers(), new(recent)
		return &r, nil
	}
	most, err := ceiling()
	if err != nil {
		return nil, err
	}
	r := &Retrier{
		dependency: &dependency{ceiling: most, allowance: allowance.NewPair(allowance.Settings{}), strain: health.NewStrain()},
		gate:       new(pause.Gate), logLimit: new(loglimit.Limiter), warned: new(warnings), recent: new(recent),
	}
	return r, r.Update(p)
}

// Update replaces the policy for calls that begin from now on. The allowance stays as full as it was.
// After an error the old policy is still in force.
func (r *Retrier) Update(p Policy) error {
	if p == nil {
		return errors.New("the Policy is nil")
	}
	set, err := NewSet(p.Budgets()...)
	if err == nil && r.checksMethods.Load() {
		err = checkMethods(set.budgets)
	}
	if err != nil {
		return err
	}
	r.updating.Lock()
	defer r.updating.Unlock()
	r.allowance.Tune(allowance.Settings(set.shared.Allowance))
	r.set.Store(set)
	for _, tell := range r.onPolicy {
		tell(set.switches())
	}
	return nil
}

// Budget returns the budget that a call of method under ctx would get now: what [Set.Lookup] gives,
// with MaxAttempts lowered to the operator's ceiling.
func (r *Retrier) Budget(ctx context.Context, method string) Budget {
	b := *r.lookup(ctx, method)
	b.MaxAttempts = min(b.MaxAttempts, r.ceiling)
	return b
}

func (r *Retrier) lookup(ctx context.Context, method string) *Budget {
	return r.set.Load().lookup(callPathOf(ctx), method)
}

// retriesOff reads the policy that is in force now, and not the one that a call began with.
func (r *Retrier) retriesOff() bool { return r.set.Load().shared.RetriesOff }

// Budgets returns a copy of the budgets that are in force.
func (r *Retrier) Budgets() []Budget {
	if r == nil || r.dependency == nil {
		return nil
	}
	return r.set.Load().Budgets()
}

// Logger returns the logger that r writes to now. It is for a driver that has something to add to that log.
func (r *Retrier) Logger() *slog.Logger {
	if r.logger == nil {
		return slog.Default()
	}
	return r.logger
}

// Observers returns the observers of r. It is for a driver that has something to tell them, such as a [SecondLayer].
func (r *Retrier) Observers() []Observer { return slices.Clone(r.observers) }
