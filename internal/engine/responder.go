package engine

import (
	"context"
	"time"

	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A Responder tells the caller of one request whether it may retry.
type Responder[E Exchange] struct {
	// Run is the handler's context. The transport ends it when the handler returns.
	Run *layer.Run

	request     *layer.Request
	ctx         context.Context
	server      *Server
	exchange    E
	arrival     policy.Arrival
	arrived     time.Time
	fleet       allowance.Pair
	derivesKeys bool
}

// An HTTPCaller is what an HTTP request says that a gRPC request would say in its context.
type HTTPCaller struct {
	Key string
	// Patience, if not zero, is how long the caller will wait for the response's headers.
	Patience time.Duration
}

// Accept is the first half of Serve, for a transport that must answer while its handler is still running.
// After an error, answer with that and run no handler. Otherwise call Conclude or Panicked, once.
func Accept[E Exchange](ctx context.Context, s *Server, e E, caller HTTPCaller) (Responder[E], error) {
	a := arrive(ctx, s, e)
	var timeout time.Duration
	if deadline, ok := ctx.Deadline(); ok {
		timeout = max(deadline.Sub(a.arrived), 1)
	}
	terms, err := readTerms(s, e, a.arrival.Retry)
	if err != nil {
		return a, err
	}
	request := layer.RequestTerms{Stream: e.Stream(), HTTPKey: caller.Key}
	if caller.Patience > 0 {
		request.AnswerBy = a.arrived.Add(caller.Patience - s.reserve(caller.Patience))
	}
	if timeout > 0 {
		request.Reserve = s.reserve(timeout)
	}
	if request.Reserve > 0 {
		// A handler that ends in the first half of its time, as most do, then sends its headers as it would without us.
		request.EarlyStop = layer.EarlyStop{Lead: min(request.Reserve, timeout/2), Prepare: s.PrepareEarlyStop}
	}
	a.request = layer.Serve(ctx, terms, request)
	a.Run, a.derivesKeys = &a.request.Run, terms.Keys != nil && !e.Stream()
	arrival := stall.Arrival{Method: e.Method(), Timeout: timeout, Patience: caller.Patience, Stream: e.Stream(), IsRetry: terms.Retry}
	if !s.Stall.Begin(ctx, &a.request.Stall, arrival, func() bool { return len(e.Header(wire.Key)) > 0 }) {
		return a, a.refuseRetry()
	}
	return a, nil
}

// arrive reads a request's retry signals, and tells the observers of it.
func arrive[E Exchange](ctx context.Context, s *Server, e E) Responder[E] {
	a := Responder[E]{ctx: ctx, server: s, exchange: e, arrived: time.Now()}
	a.fleet = s.fleets.Get(e.Method(), func(string) allowance.Pair { return allowance.NewPair(allowance.Settings(s.Fleet)) })
	isRetry, byEnvoy := e.RetrySignals()
	a.arrival = policy.Arrival{Method: e.Method(), Retry: isRetry, Stream: e.Stream()}
	if len(s.Observers) > 0 {
		a.arrival.AllowanceLevel = a.fleet.Level(a.arrived)
	}
	s.noteArrival(ctx, a.arrival, byEnvoy, a.arrived)
	return a
}

// Conclude takes the handler's result, adds the pushback to the answer, and returns the error to answer with.
func (a *Responder[E]) Conclude(err error) error {
	a.request.CloseEarlyStop()
	switch {
	case a.request.Stall.Refused():
		err = a.refuseRetry()
	case err == nil:
		a.fleet.Succeeded(nil)
	case a.Run.HasResponded() || a.arrival.Stream && time.Since(a.arrived) >= clock.Steady:
		// A stream that has been served for a while is no failed retry, however it ends. Otherwise one restart of
		// many resumed watches would have them all told that retries are failing.
		a.fleet.Succeeded(nil)
		err = a.fail(nil, err)
	default:
		err = a.fail(a.fleet.After(fault.IsRefusal(err)), err)
	}
	a.end(err == nil || wire.IsFinal(fault.Status(err).Code()))
	return err
}

// Panicked is Conclude for a handler that did not return. Whoever recovers may answer with a retryable code.
func (a *Responder[E]) Panicked() {
	a.request.CloseEarlyStop()
	a.end(false)
	a.send(gatherPushback(a.Run, wire.Pushback{}, nil, time.Now()))
}

// end is told whether the handler succeeded or gave the application's final word.
func (a *Responder[E]) end(answered bool) {
	a.request.Stall.End(answered)
	if value := rerunValue(a.Run, a.derivesKeys); value != "" {
		a.exchange.SetTrailer(wire.Rerun, value)
	}
}

// send adds p to whatever pushback the handler has set by itself.
func (a *Responder[E]) send(p wire.Pushback) {
	all := p.Merge(a.exchange.HandlerPushback(time.Now()))
	a.exchange.SendPushback(p)
	if p.RetriesFailing && !p.Stop {
		a.exchange.SetTrailer(wire.RetriesFailing, wire.Yes)
	}
	if all.Stop || all.Spent > 0 {
		a.stopEnvoy()
	}
	a.server.noteSignal(a.ctx, a.arrival, signalOf(all), p.RetriesFailing)
}

// stopEnvoy repeats a stop in the only form that Envoy obeys.
func (a *Responder[E]) stopEnvoy() {
	if wire.CameThroughEnvoy(func(name string) []string { return a.exchange.Header(name) }) {
		a.exchange.SetTrailer(wire.EnvoyRateLimited, "true")
	}
}

// refuseRetry answers a retry that a stalled server has not run. Stock clients obey the stop. Ours learn from
// the second trailer that it holds for this replica alone.
func (a *Responder[E]) refuseRetry() error {
	a.exchange.SendPushback(wire.Pushback{Stop: true})
	a.exchange.SetTrailer(wire.Stalled, wire.Yes)
	a.stopEnvoy()
	a.server.noteSignal(a.ctx, a.arrival, policy.SignalRefused, false)
	return stall.ErrRefused
}

// readTerms returns the terms of the handler's Run. If the server has a Scope, they derive keys from the request's.
func readTerms[E Exchange](s *Server, e E, isRetry bool) (terms layer.Terms, err error) {
	terms.Retry = isRetry
	if s.Scope != nil {
		if key, _ := keys.One(e.Header(wire.Key)); key != "" {
			parent := keys.Parent{Scope: s.Scope, Key: key, Method: keyMethod(e.Method())}
			parent.Fingerprint, err = e.Fingerprint()
			terms.Keys = &keys.Deriver{Parent: parent}
		}
	}
	return terms, err
}

// fail tells the caller of a handler that failed with err whether and when to retry.
// fleet is nil if the failure says nothing about the fleet's retries.
func (a *Responder[E]) fail(fleet *allowance.Bucket, err error) error {
	now, st := time.Now(), fault.Status(err)
	asked, _ := fault.Classification(err)
	p := gatherPushback(a.Run, asked, st, now)

	retryable := policy.Budget{}.Retryable(st.Err())
	// grpc-java retries any code that comes with a delay, so send one only where a retry is wanted.
	p.Hinted = p.Hinted && (retryable || asked.Hinted)
	// A failure with a hint is the server pacing its clients, so it costs the fleet nothing.
	if fleet != nil && retryable && !p.Hinted && !a.exchange.HandlerPushback(now).Hinted {
		fleet.Charge(now, a.arrival.Retry)
		// One replica cannot know whether the others are well, so by default it leaves the stop to its clients.
		p.RetriesFailing = fleet.InOutage(now, allowance.Whole)
		p.Stop = p.Stop || p.RetriesFailing && a.server.FleetStops
	}
	if !wire.WorthSending(st.Code(), asked) {
		return err
	}
	a.send(p)

	// The hint also goes into the status, as RetryInfo: an answer that reports spent attempts has no other room for it.
	if p.Hinted && !p.Stop {
		return policy.RetryAfter(err, p.Hint)
	}
	return err
}

// gatherPushback merges what the handler's calls said, what the handler asked for, and the hint in its status.
func gatherPushback(run *layer.Run, asked wire.Pushback, st *status.Status, now time.Time) wire.Pushback {
	p, longestHint := run.Pushback().Gathered(now)
	p.Stop = p.Stop || run.Writes().Unrepeatable()

	// Ignore a RetryInfo that is within a millisecond of a downstream call's hint. The handler is only
	// relaying that call's error, and p holds what is left of the wait.
	inStatus := wire.FromStatus(st)
	if inStatus.Hint <= longestHint && longestHint-inStatus.Hint <= time.Millisecond {
		inStatus.Hint = 0
	}
	return p.Merge(asked).Merge(inStatus)
}

// rerunValue says what sending the request again would do to the handler's writes, or is "" if there is
// nothing to say. The caller may be rerun even after this request has succeeded, and has no other way to know.
func rerunValue(run *layer.Run, derivesKeys bool) string {
	switch {
	case run.Writes().Recorded():
		return ""
	case run.Writes().Unrepeatable():
		return wire.RerunNever
	case derivesKeys, run.Writes().KeyPassedOn():
		return wire.RerunSameKey
	default:
		return ""
	}
}
