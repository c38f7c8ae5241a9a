package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// A DoOption configures one call of [Do].
type DoOption interface{ applyDo(*doOptions) error }

type doOptions struct{ parent *keys.Parent }

// keys returns the source of the keys for a Do inside outer, which may be nil.
func (o doOptions) keys(outer *layer.Run) *keys.Loop {
	if o.parent != nil {
		return keys.NewLoop(*o.parent)
	}
	return keys.Within(outer.Keys())
}

type keyOption struct{ scope, key string }

// WithKey names the piece of work that [Do] runs, such as a message by its id. The runs of one Do
// always give their gRPC writes the same idempotency keys. With WithKey, so does every other Do of the
// same work, in this process or another.
// scope keeps apart tenants, or kinds of work, that might use the same key.
func WithKey(scope, key string) DoOption { return keyOption{scope, key} }

func (k keyOption) applyDo(o *doOptions) error {
	if k.scope == "" {
		return errors.New("policy.WithKey: the scope is empty")
	}
	o.parent = &keys.Parent{Scope: keys.FixedScope(k.scope), Key: k.key}
	return keys.Check(k.key)
}

// Do is [Retrier.Do] on a Retrier of its own, so it shares no allowance with other calls.
// For work that runs often, keep a [Retrier]. If p is one, Do does share its allowance.
func Do(ctx context.Context, p Policy, fn func(context.Context) error, opts ...DoOption) error {
	r, err := NewRetrier(p)
	if err != nil {
		return err
	}
	if _, shared := p.(*Retrier); !shared {
		r.warned, r.logLimit = &warnedByDo, &logLimitOfDo
	}
	return r.Do(ctx, fn, opts...)
}

// DoValue is [Do] for a function that returns a value. It returns that of the run which succeeded, or else the zero
// value with Do's error. Pass a [Retrier] as p to share its allowance.
func DoValue[T any](ctx context.Context, p Policy, fn func(context.Context) (T, error), opts ...DoOption) (T, error) {
	var result T
	err := Do(ctx, p, func(ctx context.Context) error {
		value, err := fn(ctx)
		if err == nil {
			result = value
		}
		return err
	}, opts...)
	return result, err
}

// Do runs fn until it succeeds or the budget says no more. fn runs on the caller's goroutine, and
// must return when its context ends. [Budget.Retryable] says which errors are retried; under a
// budget that is Unsafe or Confirmed none is, since nothing proves that fn had no effect.
//
// Do is one layer with the calls that fn makes through interceptor, httpretry or a nested Do. It does not
// retry what they gave up on, nor after they sent a write that a rerun would repeat, and on its own
// retries they get one attempt each. Every run gives the same write the same idempotency key. A write is
// the same if its method and request are, so read what may change between runs through idempotency.Remember.
//
// So fn must start from the beginning each time. If it carries on where it stopped, a write that equals one
// of an earlier run is taken for that one, unless a Step tells them apart. A write that every run must make
// anew, such as taking a lock that the last run released, needs a new idempotency.Key in each run.
//
// fn's context ends when fn returns, and with it the body of any HTTP response. Read the body inside fn, or use
// package httpretry in place of Do. For a write that fn makes through an SDK, idempotency.StepKey gives a key
// that every run shares.
func (r *Retrier) Do(ctx context.Context, fn func(context.Context) error, opts ...DoOption) error {
	var o doOptions
	for _, opt := range opts {
		if opt == nil {
			return errors.New("a DoOption is nil")
		}
		if err := opt.applyDo(&o); err != nil {
			return err
		}
	}
	var c Call
	step, err := c.beginLoop(ctx, r, oneAtATime)
	if err != nil {
		return err
	}
	defer c.endLoop()
	for loop, values := o.keys(c.run), new(layer.Values); c.awaitRun(&step); {
		step = c.reportRun(step, c.runOnce(step, fn, loop, values))
	}
	return step.Err
}

// beginLoop begins a call whose attempts are runs of a function, and returns its first step. Unless it returns
// an error, endLoop must follow.
func (c *Call) beginLoop(ctx context.Context, r *Retrier, m mode) (Step, error) {
	if err := ctx.Err(); err != nil {
		if cause := causeOf(ctx); cause != nil {
			err = fmt.Errorf("%w: %w", err, cause)
		}
		return Step{}, err
	}
	now := time.Now()
	c.begin(ctx, r, Request{Wakes: true}, now)
	c.mode, c.history.longLived = m, m == kept
	if match.Repeats(c.budget.Safety, false) {
		c.hazard = layer.RepeatsAlways
		c.run.Writes().Count(c.hazard, 1)
	}
	return c.Next(now), nil
}

func (c *Call) endLoop() {
	c.Release()
	c.run.Writes().Settle(c.hazard)
}

// awaitRun sits out any waits, and reports whether the step that follows them is to run the function.
func (c *Call) awaitRun(step *Step) bool {
	for step.Action == Wait {
		clock.Sleep(cmp.Or(step.Wake, c.ctx), step.Delay)
		*step = c.Next(time.Now())
	}
	return step.Action == Send
}

// reportRun takes the result of a run. f has no Err if it succeeded.
func (c *Call) reportRun(sent Step, f Failure) Step {
	if f.Err == nil {
		return c.Report(sent, nil, time.Now())
	}
	return c.Fail(sent, f, time.Now())
}

// beginRun begins a run of the call's function, on the terms that Do and Keep have in common.
// keeper is nil for a Do, and values for a Keep.
func (c *Call) beginRun(ctx context.Context, terms layer.Terms, keeper *layer.Keeper, values *layer.Values) *layer.Run {
	c.inner = &layer.Loop{Gate: c.retrier.gate, Ticket: c.holds.ticket, Keeper: keeper, Values: values}
	terms.KeepsPushback, terms.Loop = true, c.inner
	return layer.Begin(ctx, terms)
}

// runOnce is one attempt of a Do.
func (c *Call) runOnce(step Step, fn func(context.Context) error, loop *keys.Loop, values *layer.Values) Failure {
	ctx := c.ctx
	if !c.budget.Observe {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, step.Deadline)
		defer cancel()
	}
	run := c.beginRun(ctx, layer.Terms{Retry: step.Previous > 0, Keys: loop.NewRun()}, nil, values)
	defer run.End()

	err := fn(run)
	if err == nil {
		return Failure{}
	}
	beneath, _ := run.Pushback().Gathered(time.Now())
	return Failure{Err: err, beneath: beneath, Unrepeatable: run.Writes().Unrepeatable()}
}
