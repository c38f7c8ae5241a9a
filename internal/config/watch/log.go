package watch

import (
	"cmp"
	"log/slog"
	"strings"
)

// Log writes the line for one reload, which runbooks look for. changes matter only if err is nil.
func Log(logger *slog.Logger, changes []string, err error) {
	if err != nil {
		logger.Error("retry policy not reloaded; the last good one stays in force", "error", err)
		return
	}
	logger.Info("retry policy reloaded", "changes", cmp.Or(strings.Join(changes, "; "), "none"))
}
