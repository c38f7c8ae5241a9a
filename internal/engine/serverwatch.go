package engine

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// This file holds what a Server tells its log and its observers.

func (s *Server) logger() *slog.Logger { return cmp.Or(s.Logger, slog.Default()) }

// shortName cuts a name that has come from the network to a length that a log can take.
func shortName(name string) string { return name[:min(len(name), descriptor.MaxName)] }

func (s *Server) noteArrival(ctx context.Context, a policy.Arrival, byEnvoy bool, now time.Time) {
	if s.logLimit.Owes() {
		s.logLimit.Summarize(ctx, s.logger(), now)
	}
	for _, o := range s.Observers {
		if o.OnArrival != nil {
			o.OnArrival(ctx, a)
		}
	}
	if byEnvoy && s.found.first(LayerEnvoy) {
		method := shortName(a.Method)
		service, _ := descriptor.Split(method)
		if match.IsHTTP(method) {
			service = "http"
		}
		report(ctx, s.logger(), s.Observers, policy.SecondLayer{Name: layerNames[LayerEnvoy], Dependency: service, Method: method, Advice: envoyAdvice})
	}
}

// noteSignal logs at Warn only what the server has found out by itself. A stop or a hint passes on the failure
// of a call, which has its own line, or is the handler's wish.
func (s *Server) noteSignal(ctx context.Context, a policy.Arrival, signal policy.Signal, fleetIsEmpty bool) {
	if signal == "" {
		return
	}
	logger, level := s.logger(), slog.LevelDebug
	if signal == policy.SignalRefused || fleetIsEmpty {
		level = slog.LevelWarn
	}
	if logger.Enabled(ctx, level) && s.logLimit.Admit(level, time.Now()) {
		logger.LogAttrs(ctx, level, "retry signal sent",
			slog.String("method", shortName(a.Method)), slog.String("signal", string(signal)), slog.Bool("retry", a.Retry))
	}
	for _, o := range s.Observers {
		if o.OnSignal != nil {
			o.OnSignal(ctx, a, signal)
		}
	}
}

// signalOf returns "" if p says nothing.
func signalOf(p wire.Pushback) policy.Signal {
	switch {
	case p.Stop:
		return policy.SignalStop
	case p.RetriesFailing:
		return policy.SignalRetriesFailing
	case p.Spent > 0:
		return policy.SignalSpent
	case p.Hinted:
		return policy.SignalHint
	default:
		return ""
	}
}
