package engine

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine/allowance"
	"github.com/retrybudget/retrybudget/internal/engine/clock"
	"github.com/retrybudget/retrybudget/internal/engine/fault"
	"github.com/retrybudget/retrybudget/internal/engine/keys"
	"github.com/retrybudget/retrybudget/internal/engine/layer"
	"github.com/retrybudget/retrybudget/internal/engine/loglimit"
	"github.com/retrybudget/retrybudget/internal/engine/memo"
	"github.com/retrybudget/retrybudget/internal/engine/stall"
	"github.com/retrybudget/retrybudget/internal/engine/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// A Server keeps retries to one layer across a hop. Set its fields before it serves; it is then safe for
// concurrent use.
type Server struct {
	// The reserve is ReserveShare of the time that a request comes with, and at least ReserveLeast.
	ReserveShare float64
	ReserveLeast time.Duration
	// Fleet is the allowance that each method has, on behalf of all the server's clients.
	Fleet policy.Allowance
	// FleetStops makes an empty fleet allowance forbid retries, where it would only say that they are failing.
	FleetStops bool
	// Scope, if not nil, derives the keys of a handler's writes from the key of its request.
	Scope func(context.Context) (string, error)
	// Stall, if not nil, has retries refused while the server is stalled.
	Stall *stall.Detector
	// Logger is nil for slog.Default.
	Logger    *slog.Logger
	Observers []policy.Observer

	fleets   memo.Map[*allowance.Bucket]
	logLimit loglimit.Limiter
	found    layersFound
}

// An Exchange is one request and its answer, as a transport carries them.
type Exchange interface {
	Method() string
	// Stream reports whether there is no single request message.
	Stream() bool
	// Header returns the values of one of the request's headers.
	Header(name string) []string
	// Fingerprint returns a hash of the request message, or nil if it cannot be hashed. An error fails the request.
	Fingerprint() ([]byte, error)

	// HandlerPushback returns the pushback that the handler has put in the answer by itself.
	HandlerPushback(now time.Time) wire.Pushback
	// SendPushback adds p to the answer, beside any that the handler has put there.
	SendPushback(p wire.Pushback)
	// SetTrailer adds one value to the end of the answer.
	SetTrailer(name, value string)
}

// Serve runs handler, whose calls learn from their context whether they may retry. It then tells the caller
// whether the request may be retried, and returns the error to answer with.
func Serve[E Exchange](ctx context.Context, s *Server, e E, handler func(*layer.Run) error) error {
	var timeout time.Duration
	arrived := time.Now()
	if deadline, ok := ctx.Deadline(); ok {
		timeout = max(deadline.Sub(arrived), 1)
	}
	fleet := s.fleets.Get(e.Method(), func(string) *allowance.Bucket { return allowance.New(allowance.Settings(s.Fleet)) })
	isRetry, byEnvoy := wire.ReadRetrySignals(func(name string) []string { return e.Header(name) })
	a := answer[E]{ctx, s, e, policy.Arrival{Method: e.Method(), Retry: isRetry, Stream: e.Stream(), AllowanceLevel: fleet.Level(arrived)}}
	s.noteArrival(ctx, a.arrival, byEnvoy, arrived)

	terms, err := readTerms(s, e, isRetry, timeout)
	if err != nil {
		return err
	}
	run := layer.Begin(ctx, terms)
	arrival := stall.Arrival{Method: e.Method(), Timeout: timeout, Stream: e.Stream(), IsRetry: terms.Retry}
	if !s.Stall.Begin(ctx, &run.Stall, arrival, func() bool { return len(e.Header(wire.Key)) > 0 }) {
		return a.refuseRetry()
	}
	returned := false
	defer func() {
		run.End()
		run.Stall.End(returned && (err == nil || wire.IsFinal(fault.Status(err).Code())))
		if value := rerunValue(run, terms.Keys != nil && !e.Stream()); value != "" {
			e.SetTrailer(wire.Rerun, value)
		}
		// A recovery interceptor around this one may answer a panic with a retryable code.
		if !returned {
			a.send(gatherPushback(run, wire.Pushback{}, nil, time.Now()))
		}
	}()
	err = handler(run)
	returned = true
	if run.Stall.Refused() {
		return a.refuseRetry()
	}

	if err == nil {
		fleet.Succeeded(false)
		return nil
	}
	// A stream that has been served for a while is no failed retry, however it ends. Otherwise one restart of
	// many resumed watches would have them all told that retries are failing.
	if run.HasResponded() || e.Stream() && time.Since(arrived) >= clock.Steady {
		fleet.Succeeded(false)
		fleet = nil
	}
	return a.fail(run, fleet, err)
}

// An answer tells the caller of one request whether it may retry.
type answer[E Exchange] struct {
	ctx      context.Context
	server   *Server
	exchange E
	arrival  policy.Arrival
}

// send adds p to whatever pushback the handler has set by itself.
func (a answer[E]) send(p wire.Pushback) {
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
func (a answer[E]) stopEnvoy() {
	if wire.CameThroughEnvoy(func(name string) []string { return a.exchange.Header(name) }) {
		a.exchange.SetTrailer(wire.EnvoyRateLimited, "true")
	}
}

// refuseRetry answers a retry that a stalled server has not run. Stock clients obey the stop. Ours learn from
// the second trailer that it holds for this replica alone.
func (a answer[E]) refuseRetry() error {
	a.exchange.SendPushback(wire.Pushback{Stop: true})
	a.exchange.SetTrailer(wire.Stalled, wire.Yes)
	a.stopEnvoy()
	a.server.noteSignal(a.ctx, a.arrival, policy.SignalRefused, false)
	return stall.ErrRefused
}

// readTerms also reads the request's key. timeout is the time that it came with, or zero.
func readTerms[E Exchange](s *Server, e E, isRetry bool, timeout time.Duration) (terms layer.Terms, err error) {
	terms.Serves, terms.Streams, terms.Retry = true, e.Stream(), isRetry
	if timeout > 0 {
		terms.Reserve = max(time.Duration(s.ReserveShare*float64(timeout)), s.ReserveLeast)
	}
	if s.Scope != nil {
		if key, _ := keys.One(e.Header(wire.Key)); key != "" {
			parent := keys.Parent{Scope: s.Scope, Key: key, Method: e.Method()}
			parent.Fingerprint, err = e.Fingerprint()
			terms.Keys = &keys.Deriver{Parent: parent}
		}
	}
	return terms, err
}

// fail tells the caller of a handler that failed with err whether and when to retry.
// fleet is nil if the failure says nothing about the fleet's retries.
func (a answer[E]) fail(run *layer.Run, fleet *allowance.Bucket, err error) error {
	now, st := time.Now(), fault.Status(err)
	asked, _ := fault.Classification(err)
	p := gatherPushback(run, asked, st, now)

	retryable := policy.Budget{}.Retryable(st.Err())
	// grpc-java retries any code that comes with a delay, so send one only where a retry is wanted.
	p.Hinted = p.Hinted && (retryable || asked.Hinted)
	// A failure with a hint is the server pacing its clients, so it costs the fleet nothing.
	if fleet != nil && retryable && !p.Hinted && !a.exchange.HandlerPushback(now).Hinted {
		if a.arrival.Retry {
			fleet.Take(now, allowance.Whole)
		}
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
	p, longestHint := run.Pushback(now)
	p.Stop = p.Stop || run.Unrepeatable()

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
	case run.Recorded():
		return ""
	case run.Unrepeatable():
		return wire.RerunNever
	case derivesKeys, run.KeyPassedOn():
		return wire.RerunSameKey
	default:
		return ""
	}
}
