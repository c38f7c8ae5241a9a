package integration_test

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/retrybudget/retrybudget/"

func imports(t *testing.T, args ...string) []string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...).Output()
	require.NoError(t, err)
	return strings.Fields(string(out))
}

func TestCorePackagesStayLight(t *testing.T) {
	all := imports(t, "-deps", module+"interceptor", module+"interceptor/failover", module+"idempotency", module+"policy")
	require.Contains(t, all, "google.golang.org/grpc")
	for _, pkg := range all {
		// database/sql/driver is only interfaces, which google/uuid implements.
		assert.NotRegexp(t, `yaml|pgx|redis|opentelemetry|^database/sql$|^testing$`, pkg)
	}
	assert.NotContains(t, imports(t, "-deps", module+"policy"), "google.golang.org/grpc")
	assert.NotContains(t, imports(t, "-deps", module+"idempotency"), module+"interceptor")
}

func TestExamplesCanBeCopiedOut(t *testing.T) {
	all := imports(t, "-f", `{{join .Imports " "}}`, module+"examples/...")
	require.Contains(t, all, module+"interceptor")
	for _, pkg := range all {
		assert.NotContains(t, pkg, "/internal")
	}
}

func TestTheRuntimeImportsNoTooling(t *testing.T) {
	all := imports(t, "-deps", module+"internal/engine/...", module+"policy", module+"interceptor", module+"idempotency")
	require.Contains(t, all, module+"internal/engine")
	for _, pkg := range all {
		assert.NotRegexp(t, module+`(internal/config|internal/testkit|cmd)`, pkg)
	}
	// The engine takes its codes and statuses from gRPC, but must work for a transport that is not gRPC.
	assert.NotContains(t, imports(t, "-deps", module+"internal/engine"), "google.golang.org/grpc")
}

// storeys lists the runtime from the top down. A package may import only those of its own storey or a lower one.
// docs/architecture.md has the same list.
var storeys = [][]string{
	{"interceptor", "httpretry", "idempotency", "internal/debugpage"},
	{"internal/engine"},
	{"policy"},
	{"internal/run"},
	{"internal/health"},
	{"internal/wire"},
	{"internal/clock", "internal/loglimit"},
}

// storeyOf returns -1 for a package that is not part of the runtime.
func storeyOf(pkg string) int {
	if strings.HasPrefix(pkg, module+"policy/policyfile") {
		return -1
	}
	return slices.IndexFunc(storeys, func(folders []string) bool {
		return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(pkg+"/", module+folder+"/") })
	})
}

func TestImportsPointOneWay(t *testing.T) {
	for _, line := range imports(t, "-f", `{{.ImportPath}},{{join .Imports ","}}`, module+"...") {
		pkgs := strings.Split(line, ",")
		from := storeyOf(pkgs[0])
		if from < 0 {
			assert.NotRegexp(t, module+`internal/`, regexp.MustCompile(`internal/(config|testkit)`).ReplaceAllString(pkgs[0], ""), "it has no storey")
			continue
		}
		for _, to := range pkgs[1:] {
			// The metrics of a reload are those of a policy file's watcher.
			if strings.HasPrefix(to, module) && !strings.HasSuffix(pkgs[0], "otelretry") {
				assert.GreaterOrEqual(t, storeyOf(to), from, "%s imports %s", pkgs[0], to)
			}
		}
	}
}
