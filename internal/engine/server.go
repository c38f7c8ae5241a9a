package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/loglimit"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
	"github.com/retrybudget/retrybudget/policy"
)

// A Server keeps retries to one layer across a hop. Set its fields before it serves; it is then safe for
// concurrent use.
type Server struct {
	// Fleet is the allowance that each method has, on behalf of all the server's clients.
	Fleet policy.Allowance
	// FleetStops makes an empty fleet allowance forbid retries, where it would only say that they are failing.
	FleetStops bool
	// Scope, if not nil, derives the keys of a handler's writes from the key of its request.
	Scope func(context.Context) (string, error)
	// Stall, if not nil, has retries refused while the server is stalled.
	Stall *stall.Detector
	// PrepareEarlyStop is [layer.EarlyStop.Prepare], or nil for a transport that cannot send one.
	PrepareEarlyStop func(request context.Context) (context.Context, func())
	// Observing, if not nil, is asked for each request. While it says so, the Server sends no signal and refuses nothing.
	Observing func() bool
	// Logger is nil for slog.Default.
	Logger    *slog.Logger
	Observers []policy.Observer

	// The reserve is reserveShare of the time that a request comes with, and at least reserveLeast.
	reserveShare float64
	reserveLeast time.Duration

	fleets   memo.Map[allowance.Pair]
	logLimit loglimit.Limiter
	found    layersFound
}

// SetDefaults gives a new Server the settings that options start from.
func (s *Server) SetDefaults() {
	s.reserveShare, s.reserveLeast, s.Stall = 0.1, 100*time.Millisecond, new(stall.Detector)
}

// SetReserve is the option WithReserve.
func (s *Server) SetReserve(share float64, least time.Duration) error {
	if !(share >= 0 && share < 1) || least < 0 {
		return fmt.Errorf("WithReserve needs a share from 0 to below 1 and a time that is not negative, not %v and %v", share, least)
	}
	s.reserveShare, s.reserveLeast = share, least
	return nil
}

// SetObserving is the option ObserveWhile.
func (s *Server) SetObserving(observing func() bool) error {
	if s.Observing = observing; observing == nil {
		return errors.New("ObserveWhile needs a function")
	}
	return nil
}

// Observes reports whether a request that arrives now is only to be observed.
func (s *Server) Observes() bool { return s.Observing != nil && s.Observing() }

// Observe stands in for Serve while the Server observes. It counts the request, and returns the context for its handler,
// which the transport must End. The handler's calls need that, since their own policies may be enforced.
func Observe[E Exchange](ctx context.Context, s *Server, e E, httpKey string) *layer.Run {
	a := arrive(ctx, s, e)
	terms, err := readTerms(s, e, a.arrival.Retry)
	if err != nil {
		terms.Keys = nil
	}
	return &layer.Serve(ctx, terms, layer.RequestTerms{Stream: e.Stream(), HTTPKey: httpKey}).Run
}

func (s *Server) reserve(timeout time.Duration) time.Duration {
	return max(time.Duration(s.reserveShare*float64(timeout)), s.reserveLeast)
}

// An Exchange is one request and its answer, as a transport carries them.
type Exchange interface {
	Method() string
	// Stream reports whether there is no single request message.
	Stream() bool
	// Header returns the values of one of the request's headers.
	Header(name string) []string
	// RetrySignals is [wire.ReadRetrySignals] for those headers.
	RetrySignals() (retry, byEnvoy bool)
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
	if s.Observes() {
		run := Observe(ctx, s, e, "")
		defer run.End()
		return handler(run)
	}
	a, err := Accept(ctx, s, e, HTTPCaller{})
	if err != nil {
		return err
	}
	returned := false
	defer func() {
		a.Run.End()
		if !returned {
			a.Panicked()
		}
	}()
	err = handler(a.Run)
	returned = true
	return a.Conclude(err)
}
