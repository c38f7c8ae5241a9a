package policy

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"

	"github.com/retrybudget/retrybudget/internal/loglimit"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

// warnings remembers what the log has been warned of.
type warnings struct{ given memo.Map[*atomic.Bool] }

// These are shared by the Retriers that the function Do makes for each of its calls, or each would log afresh.
var (
	warnedByDo   warnings
	logLimitOfDo loglimit.Limiter
)

func (w *warnings) first(topic string) bool {
	return !w.given.Get(topic, func(string) *atomic.Bool { return new(atomic.Bool) }).Swap(true)
}

// warnIfUnmet tells the log, once, of a call that does not get what it asked for. b is what it gets.
func (r *Retrier) warnIfUnmet(ctx context.Context, b *Budget, req Request) {
	if path := callPathOf(ctx); path != "" && path != b.CallPath && r.warned.first("path "+string(path)) {
		r.Logger().LogAttrs(ctx, slog.LevelWarn, "a call names a call path that the policy lacks, and gets the default",
			slog.String("dependency", b.Dependency), slog.String("callPath", string(path)), slog.String("default", string(b.CallPath)),
			slog.String("advice", "add a budget for that call path"))
	}
	var above []string
	if req.MaxAttempts > b.MaxAttempts {
		above = append(above, "MaxAttempts")
	}
	if req.Total > b.Total {
		above = append(above, "Total")
	}
	if req.AttemptTimeout > b.AttemptTimeout {
		above = append(above, "AttemptTimeout")
	}
	if settings := strings.Join(above, ", "); settings != "" && r.warned.first(settings+" "+req.Method) {
		r.Logger().LogAttrs(ctx, slog.LevelWarn, "a call asks for more than its budget, and gets the budget",
			slog.String("dependency", b.Dependency), slog.String("method", req.Method), slog.String("settings", settings),
			slog.String("advice", "call options only lower a budget; add a method rule or a call path"))
	}
}
