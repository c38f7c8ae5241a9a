package policy_test

import (
	"log/slog"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

var web = wiring.Web

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

type change = func(*policy.Budget)

func TestPresetsFitTheirWorstCase(t *testing.T) {
	for _, b := range []policy.Budget{policy.WebRequest(), policy.MessageHandler(), policy.ScheduledJob(), policy.CommandLine()} {
		require.NoError(t, b.Validate())
		_, sent := drive(t, b, func(step policy.Step) (time.Time, error) { return step.Deadline, errDown })
		require.Len(t, sent, b.MaxAttempts, b.CallPath)
		last := sent[len(sent)-1]
		assert.Equal(t, b.AttemptTimeout, last.Deadline.Sub(last.at), "%s: the last attempt has its whole timeout", b.CallPath)
	}
}

func TestCommandLineOutlastsANegativeCache(t *testing.T) {
	for range 1000 {
		_, sent := drive(t, policy.CommandLine(), nil)
		require.LessOrEqual(t, sent[1].at.Sub(epoch), 1300*time.Millisecond)
		require.Greater(t, sent[3].at.Sub(epoch), 10*time.Second)
	}
}

func TestValidateNamesTheField(t *testing.T) {
	for want, change := range map[string]change{
		"MaxAttempts must be 1 to 8, the first attempt included, not 0":  func(b *policy.Budget) { b.MaxAttempts = 0 },
		"MaxAttempts must be 1 to 8, the first attempt included, not 9":  func(b *policy.Budget) { b.MaxAttempts = 9 },
		"Total must be positive, not 0s":                                 func(b *policy.Budget) { b.Total = 0 },
		"AttemptTimeout must be positive, not -1s":                       func(b *policy.Budget) { b.AttemptTimeout = -time.Second },
		"AttemptTimeout (5s) must be less than Total (5s)":               func(b *policy.Budget) { b.AttemptTimeout = b.Total },
		"BaseDelay must not be negative, and is -1ns":                    func(b *policy.Budget) { b.BaseDelay = -1 },
		"MaxDelay (0s) must be at least BaseDelay (100ms)":               func(b *policy.Budget) { b.MaxDelay = 0 },
		"Factor must be a finite number of at least 1, not 0.5":          func(b *policy.Budget) { b.Factor = 0.5 },
		"Factor must be a finite number of at least 1, not NaN":          func(b *policy.Budget) { b.Factor = math.NaN() },
		"Factor must be a finite number of at least 1, not +Inf":         func(b *policy.Budget) { b.Factor = math.Inf(1) },
		"RetryOn holds OK, which is no error code":                       func(b *policy.Budget) { b.RetryOn = []codes.Code{codes.OK} },
		`Criticality must be low, medium or high, not "urgent"`:          func(b *policy.Budget) { b.Criticality = "urgent" },
		`Safety must be idempotent, keyed, confirmed or unsafe, not "x"`: func(b *policy.Budget) { b.Safety = "x" },
		"HedgeAfter (2s) must be less than AttemptTimeout (1.5s)":        func(b *policy.Budget) { b.HedgeAfter = 2 * time.Second },
		"ReplayBytes must not be negative, and is -1":                    func(b *policy.Budget) { b.ReplayBytes = -1 },
		"Allowance.Tokens must be a finite number of at least 2, not 1":  func(b *policy.Budget) { b.Allowance.Tokens = 1 },
		"Allowance.PerSecond must be finite and positive, not -1":        func(b *policy.Budget) { b.Allowance.PerSecond = -1 },
		"HedgeAfter is only for idempotent methods, and Safety is keyed": func(b *policy.Budget) {
			b.Method, b.HedgeAfter, b.Safety = "/a.B/C", time.Second, policy.Keyed
		},
		`Method must be /pkg.Service/Method, or the start of one and then *, or for HTTP like POST /v1/orders/*, not "Charge"`: func(b *policy.Budget) { b.Method = "Charge" },
	} {
		assert.EqualError(t, web(change).Validate(), want)
	}
	assert.NoError(t, web(func(b *policy.Budget) { b.AttemptTimeout, b.MaxAttempts = b.Total, 1 }).Validate())

	all := policy.Budget{}.Validate()
	for _, field := range []string{"MaxAttempts", "Total", "AttemptTimeout"} {
		assert.ErrorContains(t, all, field)
	}
}

func rule(path policy.CallPath, method string, attempts int, changes ...change) policy.Budget {
	b := web(changes...)
	b.CallPath, b.Method, b.MaxAttempts = path, method, attempts
	return b
}

func TestSetPicksTheMostSpecific(t *testing.T) {
	set, err := policy.NewSet(
		rule("web", "", 1), rule("web", "/shop.*", 2), rule("web", "/shop.Pay/*", 3),
		rule("web", "/shop.Pay/Get*", 4, wiring.Safety(policy.Idempotent)), rule("web", "/shop.Pay/GetAndBurn", 5),
		rule("job", "", 6), rule("job", "/shop.Pay/GetAndBurn", 7, wiring.Safety(policy.Unsafe)),
		rule("job", "/shop.Pay/Watch", 8, func(b *policy.Budget) { b.LongLived = true }),
	)
	require.NoError(t, err)
	for _, c := range []struct {
		path     policy.CallPath
		method   string
		attempts int
		safety   policy.Safety
	}{
		{"web", "/other.S/M", 1, policy.Keyed},
		{"web", "/shop.Stock/Count", 2, policy.Keyed},
		{"web", "/shop.Pay/Charge", 3, policy.Keyed},
		{"web", "/shop.Pay/Get", 4, policy.Idempotent},
		{"web", "/shop.Pay/GetAndBurn", 5, policy.Unsafe},
		{"web", "shop.Pay/GetAndBurn", 5, policy.Unsafe},
		{"unknown", "/shop.Pay/Get", 4, policy.Idempotent},
		{"job", "/shop.Pay/Get", 6, policy.Idempotent},
		{"job", "/shop.Pay/GetAndBurn", 7, policy.Unsafe},
		{"web", rig.Get, 1, policy.Idempotent},
		{"web", rig.Charge, 1, policy.Keyed},
	} {
		b := set.Lookup(c.path, c.method)
		assert.Equal(t, c.attempts, b.MaxAttempts, "%s %s", c.path, c.method)
		assert.Equal(t, c.safety, b.Safety, "%s %s", c.path, c.method)
	}
	assert.True(t, set.Lookup("web", "/shop.Pay/Watch").LongLived)
	assert.Equal(t, "shop.Pay", set.Lookup("web", "/shop.Pay/Get").Dependency)
}

func TestSetRefusesWhatIsAmbiguous(t *testing.T) {
	hedged := func(b *policy.Budget) { b.HedgeAfter = time.Second }
	for want, budgets := range map[string][]policy.Budget{
		"at least one Budget":                      nil,
		"same CallPath and Method":                 {web(), web()},
		"also needs a budget with no Method":       {web(), rule("job", "/a.B/C", 3)},
		`budget "job /a.B/C": MaxAttempts must be`: {web(), rule("job", "", 3), rule("job", "/a.B/C", 0)},
		"Dependency is b here and a in an earlier": {
			web(func(b *policy.Budget) { b.Dependency = "a" }), rule("job", "", 3, func(b *policy.Budget) { b.Dependency = "b" }),
		},
		"Safety is unsafe here and keyed in an earlier": {
			rule("web", "", 3, wiring.Safety(policy.Keyed)), rule("job", "", 3, wiring.Safety(policy.Unsafe)),
		},
		"another call path says confirmed": {
			rule("web", "", 3), rule("web", "/a.B/C", 3, hedged), rule("job", "", 3), rule("job", "/a.B/C", 3, wiring.Safety(policy.Confirmed)),
		},
	} {
		_, err := policy.NewSet(budgets...)
		assert.ErrorContains(t, err, want)
	}
}

func TestSetKeepsItsOwnCopy(t *testing.T) {
	b := web(func(b *policy.Budget) { b.RetryOn = []codes.Code{codes.Aborted} })
	set, err := policy.NewSet(b)
	require.NoError(t, err)
	b.RetryOn[0] = codes.Internal
	set.Budgets()[0].RetryOn[0] = codes.Internal
	assert.Equal(t, []codes.Code{codes.Aborted}, set.Lookup("", "/a.B/C").RetryOn)
}
