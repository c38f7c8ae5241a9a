package fault

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
)

// Contain logs a panic, and stops it. Defer it on a goroutine of ours that may run the user's code: the user
// has no way to recover there, so the process would die.
func Contain(ctx context.Context, logger func() *slog.Logger) {
	value := recover()
	if value == nil {
		return
	}
	defer func() { _ = recover() }() // The logger may be what panicked.
	logger().LogAttrs(ctx, slog.LevelError, "a hook or an interceptor panicked",
		slog.String("panic", fmt.Sprint(value)), slog.String("stack", string(debug.Stack())))
}
