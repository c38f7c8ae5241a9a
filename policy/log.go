package policy

import (
	"context"
	"log/slog"
	"time"
)

// log writes the line for a decision on attempt a, if its level is on and within its limit.
func (c *Call) log(a attempt, v verdict, err error, now time.Time) {
	logger, limit, level := c.retrier.Logger(), c.retrier.logLimit, c.level(v, err)
	c.retrier.summarizeLog(c.ctx, c.budget, now)
	if logger.Enabled(c.ctx, level) && limit.Admit(level, now) {
		r := c.describe(a, v, err, now)
		logger.LogAttrs(c.ctx, level, "retry decision", r.attrs()...)
	}
}

// summarizeLog writes how many lines the log's limit has left out, if that is due.
func (r *Retrier) summarizeLog(ctx context.Context, b *Budget, now time.Time) {
	if r.logLimit.Owes() {
		r.logLimit.Summarize(ctx, r.Logger(), now, slog.String("dependency", b.Dependency))
	}
}

func (c *Call) level(v verdict, err error) slog.Level {
	switch {
	case v.decision == Retry:
		return slog.LevelInfo
	case c.outcome(v, err) != OutcomeFailed:
		return slog.LevelDebug
	case c.budget.Criticality == High:
		return slog.LevelError
	default:
		return slog.LevelWarn
	}
}

func (r *Record) attrs() []slog.Attr {
	result := slog.String("statusCode", r.StatusCode)
	if r.StatusCode == "" {
		result = slog.String("exceptionType", r.ExceptionType)
	}
	attrs := []slog.Attr{
		slog.String("correlationId", r.CorrelationID),
		slog.String("dependency", r.Dependency),
		slog.String("method", r.Method),
		slog.Int("attempt", r.Attempt),
		slog.Int("attemptsLeft", r.AttemptsLeft),
		result,
		slog.String("outcome", string(r.Outcome)),
		slog.String("decision", string(r.Decision)),
		slog.String("reason", string(r.Reason)),
		slog.Int64("delayMs", r.Delay.Milliseconds()),
		slog.Int64("timeoutMs", r.Timeout.Milliseconds()),
		slog.Int64("elapsedMs", r.Elapsed.Milliseconds()),
		slog.Int64("totalBudgetMs", r.Total.Milliseconds()),
	}
	if r.Peer != "" {
		attrs = append(attrs, slog.String("peer", r.Peer))
	}
	if r.Skipped {
		attrs = append(attrs, slog.Bool("skipped", true))
	}
	if r.Hedge {
		attrs = append(attrs, slog.Bool("hedge", true))
	}
	return attrs
}
