//go:build unix

// Package checkout_test runs examples/checkout as separate processes on PostgreSQL, while it kills and freezes them.
package checkout_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

const example = "../../examples/checkout"

// build compiles the example, and returns the program's path.
func build(t *testing.T, flags ...string) string {
	t.Helper()
	// Listing the files tells go test's cache that the test depends on them.
	_, err := os.ReadDir(example)
	require.NoError(t, err)
	program := filepath.Join(t.TempDir(), "checkout")
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"build", "-buildvcs=false", "-o", program}, flags...)...)
	cmd.Dir = example
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

// buildWithoutRemember compiles the example with a handler that reads the price anew in each run.
func buildWithoutRemember(t *testing.T) string {
	t.Helper()
	handler, err := filepath.Abs(filepath.Join(example, "checkout.go"))
	require.NoError(t, err)
	source, err := os.ReadFile(handler)
	require.NoError(t, err)
	const rememberPrice = `idempotency.Remember(ctx, "price"`
	require.Equal(t, 1, strings.Count(string(source), rememberPrice))
	changed := strings.Replace(string(source), rememberPrice, `forget(ctx, "price"`, 1) + `
func forget[T any](ctx context.Context, _ string, fn func(context.Context) (T, error)) (T, error) { return fn(ctx) }
`
	dir := t.TempDir()
	replacement, overlay := filepath.Join(dir, "checkout.go"), filepath.Join(dir, "overlay.json")
	settings, err := json.Marshal(map[string]map[string]string{"Replace": {handler: replacement}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(replacement, []byte(changed), 0o600))
	require.NoError(t, os.WriteFile(overlay, settings, 0o600))
	return build(t, "-overlay", overlay)
}

// A service is named as the example's -run flag names it.
type service string

const (
	front    service = "front"
	checkout service = "checkout"
	catalog  service = "catalog"
	payments service = "payments"
	shipping service = "shipping"
)

// A shop is two replicas of each service, and their database.
type shop struct {
	database string
	replicas map[service][2]*replica
}

func startShop(t *testing.T, program string) shop {
	t.Helper()
	// The size of a pool otherwise grows with the machine's cores, and six pools could use up PostgreSQL's connections.
	s := shop{testdb.StartPostgres(t).Schema(t) + " pool_max_conns=4", map[service][2]*replica{}}
	output, err := testdb.Command(program, "-run", "tables", "-database", s.database).CombinedOutput()
	require.NoError(t, err, "%s", output)

	start := func(name service, args ...string) string {
		args = append([]string{"-run", string(name)}, args...)
		pair := [2]*replica{startReplica(t, program, args...), startReplica(t, program, args...)}
		s.replicas[name] = pair
		return pair[0].address + "," + pair[1].address
	}
	start(front, "-checkout", start(checkout, "-database", s.database,
		"-catalog", start(catalog),
		"-payments", start(payments, "-database", s.database),
		"-shipping", start(shipping, "-database", s.database)))
	return s
}

func (s shop) logged(t *testing.T, name service) string {
	t.Helper()
	return s.replicas[name][0].logged(t) + s.replicas[name][1].logged(t)
}

// reruns counts the orders whose handler got as far as the charge more than once.
func (s shop) reruns(t *testing.T) (orders int) {
	t.Helper()
	runs := map[string]int{}
	for _, m := range regexp.MustCompile(`charging order=(\w+)`).FindAllStringSubmatch(s.logged(t, checkout), -1) {
		if runs[m[1]]++; runs[m[1]] == 2 {
			orders++
		}
	}
	return orders
}

// An entry is a row of the example's ledger.
type entry struct {
	ID, Kind, Order, Label string
	Cents                  int64
}

// ledger returns each order's entries, with charges first, then refunds, and then shipments.
func ledger(t *testing.T, database string) map[string][]entry {
	t.Helper()
	rows, err := testdb.Pool(t, database).Query(t.Context(), `SELECT id, kind, order_id, label, cents FROM example_entries ORDER BY kind`)
	require.NoError(t, err)
	entries, err := pgx.CollectRows(rows, pgx.RowToStructByPos[entry])
	require.NoError(t, err)
	byOrder := map[string][]entry{}
	for _, e := range entries {
		byOrder[e.Order] = append(byOrder[e.Order], e)
	}
	return byOrder
}
