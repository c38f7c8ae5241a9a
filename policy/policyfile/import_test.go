package policyfile_test

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

const serviceConfig = `{
  "loadBalancingConfig": [{"round_robin": {}}],
  "methodConfig": [
    {"name": [{"service": "bank.Ledger"}, {"service": "bank.Cards", "method": "Get"}], "timeout": "2.5s", "waitForReady": true,
     "retryPolicy": {"MaxAttempts": 4, "initialBackoff": ".05s", "maxBackoff": "1s", "backoffMultiplier": 1.5,
                     "retryableStatusCodes": ["UNAVAILABLE", 10]}},
    {"name": [{"service": "bank.Ledger", "method": "Post"}], "timeout": "4s"},
    {"name": [{"service": "bank.Rates"}], "timeout": "1s",
     "hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.02s"}},
    {"name": [{"service": "bank.Rates", "method": "Set"}], "timeout": "1s"}
  ],
  "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1}
}`

var commentBreak = regexp.MustCompile(`\n *#   `)

// imported returns a config's policy, and its text with each comment on one line.
func imported(t *testing.T, config string) (*policy.Set, string) {
	t.Helper()
	text, err := policyfile.ImportServiceConfig("config.json", []byte(config), "ledger")
	require.NoError(t, err)
	return ledger(t, string(text)), commentBreak.ReplaceAllString(string(text), " ")
}

func TestImportCarriesOverWhatItCan(t *testing.T) {
	set, text := imported(t, serviceConfig)
	for _, method := range []string{"/bank.Ledger/List", "/bank.Cards/Get"} {
		b := set.Lookup("", method)
		assert.Equal(t, []time.Duration{2500 * ms, 2499 * ms, 50 * ms, 1000 * ms}, []time.Duration{b.Total, b.AttemptTimeout, b.BaseDelay, b.MaxDelay})
		assert.Equal(t, 4, b.MaxAttempts)
		assert.InDelta(t, 1.5, b.Factor, 0)
		assert.Equal(t, []codes.Code{codes.Unavailable, codes.Aborted}, b.RetryOn)
		assert.Equal(t, policy.Allowance{Tokens: 10, PerSuccess: 0.1, PerSecond: 0.1}, b.Allowance)
	}
	for _, method := range []string{"/bank.Ledger/Post", "/bank.Cards/Block", "/bank.Rates/Set", "/other.Service/Get"} {
		b := set.Lookup("", method)
		assert.Equal(t, 1, b.MaxAttempts, method)
		assert.Equal(t, b.Total, b.AttemptTimeout, method)
		assert.Equal(t, policy.Keyed, b.Safety, method)
	}
	hedged := set.Lookup("", "/bank.Rates/Get")
	assert.Equal(t, 20*ms, hedged.HedgeAfter)
	assert.Equal(t, policy.Idempotent, hedged.Safety)
	assert.Equal(t, 3, hedged.MaxAttempts)
	assert.Empty(t, hedged.RetryOn, "no nonFatalStatusCodes must not become the default codes")

	assert.Contains(t, text, `Line 2: "loadBalancingConfig" is not about retries`)
	assert.Contains(t, text, `Line 4: "waitForReady" is not about retries`)
	assert.Contains(t, text, "Line 12: retryThrottling became the allowance")

	windows, _ := imported(t, "\uFEFF"+strings.NewReplacer("\n", "\r\n", "  ", "\t").Replace(serviceConfig))
	assert.Equal(t, set.Budgets(), windows.Budgets())
}

func TestImportGivesASafeValueAndANote(t *testing.T) {
	const (
		retry = `{"methodConfig": [{"name": [{"service": "a.B", "method": "C"}], "timeout": "2s", "retryPolicy": {"maxAttempts": 2,
			"initialBackoff": "0.3s", "maxBackoff": "7s", "backoffMultiplier": 3, "retryableStatusCodes": ["ABORTED"]}}]}`
		hedge = `{"methodConfig": [{"name": [{}], "timeout": "2s", "hedgingPolicy": {"maxAttempts": 2, "hedgingDelay": "0.3s"}}]}`
	)
	var (
		attempts  = func(b policy.Budget) int64 { return int64(b.MaxAttempts) }
		factor    = func(b policy.Budget) int64 { return int64(b.Factor) }
		total     = func(b policy.Budget) int64 { return b.Total.Milliseconds() }
		baseDelay = func(b policy.Budget) int64 { return b.BaseDelay.Milliseconds() }
		maxDelay  = func(b policy.Budget) int64 { return b.MaxDelay.Milliseconds() }
		hedgeAt   = func(b policy.Budget) int64 { return b.HedgeAfter.Milliseconds() }
		tokens    = func(b policy.Budget) int64 { return int64(b.Allowance.Tokens) }
	)
	for _, c := range []struct {
		config, old, new string
		get              func(policy.Budget) int64
		want             int64
		note             string
	}{
		{retry, `"maxAttempts": 2,`, ``, attempts, 3, "maxAttempts is missing"},
		{retry, `"maxAttempts": 2`, `"maxAttempts": 100`, attempts, 5, "gRPC caps at 5"},
		{retry, `"maxAttempts": 2`, `"maxAttempts": 0`, attempts, 1, "there is no retry"},
		{retry, `["ABORTED"]`, `[]`, attempts, 1, "no status code"},
		{retry, `["ABORTED"]`, `["OK"]`, attempts, 1, "no status code"},
		{retry, `["ABORTED"]`, `null`, attempts, 1, "no status code"},
		{retry, `"retryPolicy"`, `"retry_policy"`, attempts, 1, "If it means retryPolicy, mend it"},
		{retry, `"C"`, `" C"`, attempts, 1, `"a.B/ C" is left out`},
		{retry, `"C"`, `"C*"`, attempts, 1, `"a.B/C*" is left out`},
		{retry, `"C"`, `"C\nmaxAttempts: 8"`, attempts, 1, `"a.B/C\nmaxAttempts: 8" is left out`},
		{retry, `"2s"`, `"0s"`, total, 300_000, "missing or 0s"},
		{retry, `"timeout": "2s",`, ``, total, 300_000, "missing or 0s"},
		{retry, `"2s"`, `"0.0001s"`, total, 3, "raised to 3 ms"},
		{retry, `"0.3s"`, `"0s"`, baseDelay, 100, "initialBackoff is missing"},
		{retry, `"0.3s"`, `"0.0001s"`, baseDelay, 2, "raised to 2 ms"},
		{retry, `"0.3s"`, `"9s"`, baseDelay, 7000, "baseDelayMs: 7000"},
		{retry, `"maxBackoff": "7s",`, ``, maxDelay, 1000, "maxBackoff is missing"},
		{retry, `"backoffMultiplier": 3,`, ``, factor, 2, "backoffMultiplier is missing"},
		{retry, `: 3,`, `: 0.5,`, factor, 1, "may not shrink"},
		{retry, `{"methodConfig"`, `{"retryThrottling": {"maxTokens": 1, "tokenRatio": 1}, "methodConfig"`, tokens, 2, "at least 2 tokens"},
		{retry, `{"methodConfig"`, `{"retryThrottling": {"maxTokens": 9}, "methodConfig"`, tokens, 50, "not valid in gRPC"},
		{hedge, `, "hedgingDelay": "0.3s"`, ``, hedgeAt, 1, "hedgingDelay was 0 ms"},
		{hedge, `"0.3s"`, `"5s"`, hedgeAt, 1998, "hedgingDelay was 5000 ms"},
		{hedge, `"maxAttempts": 2`, `"maxAttempts": 1`, hedgeAt, 0, "there is no retry"},
	} {
		require.Contains(t, c.config, c.old)
		set, text := imported(t, strings.Replace(c.config, c.old, c.new, 1))
		assert.Equal(t, c.want, c.get(set.Lookup("", "/a.B/C")), "%s to %s", c.old, c.new)
		assert.Contains(t, text, c.note)
	}
}

func TestImportTakesTheAttemptTimeout(t *testing.T) {
	const config = `{"methodConfig": [{"name": [{}], "timeout": "2s", "retryPolicy": {"maxAttempts": 3, "perAttemptRecvTimeout": "0.3s",
		"initialBackoff": "0.1s", "maxBackoff": "0.1s", "backoffMultiplier": 2, "retryableStatusCodes": ["ABORTED"]}}]}`
	for name, c := range map[string]struct {
		edits          []string
		timeout, total time.Duration
		attempts       int
		note           string
	}{
		"as it is":          {nil, 300 * ms, 2000 * ms, 3, "perAttemptRecvTimeout became timeoutMs"},
		"a fraction":        {[]string{"0.3s", "0.0001s"}, ms, 2000 * ms, 3, "became timeoutMs"},
		"most of the total": {[]string{"0.3s", "1.5s"}, 1500 * ms, 2000 * ms, 3, "acceptWarnings: [attempts-do-not-fit]"},
		"the whole total":   {[]string{"0.3s", "2s"}, 1999 * ms, 2000 * ms, 3, "was 2000 ms, so the timeout ends the call first"},
		"past the total":    {[]string{"0.3s", "9s"}, 1999 * ms, 2000 * ms, 3, "was 9000 ms"},
		"zero":              {[]string{"0.3s", "0s"}, 1999 * ms, 2000 * ms, 3, "perAttemptRecvTimeout is 0s"},
		"no codes":          {[]string{`"ABORTED"`, ""}, 300 * ms, 2000 * ms, 3, "retryOn: []"},
		"one attempt":       {[]string{": 3,", ": 1,"}, 300 * ms, 2000 * ms, 1, "there is no retry"},
		"no total":          {[]string{`"timeout": "2s",`, ""}, 300 * ms, 5 * time.Minute, 3, "needs a limit: 300000 ms"},
		"long, no total":    {[]string{`"timeout": "2s",`, "", "0.3s", "600s"}, 10 * time.Minute, 30*time.Minute + 260*ms, 3, "needs a limit: 1800260 ms"},
		"the longest":       {[]string{`"timeout": "2s",`, "", "0.3s", "9223372036.854s"}, 9223372036853 * ms, 9223372036854 * ms, 3, "ends the call first"},
	} {
		set, text := imported(t, strings.NewReplacer(c.edits...).Replace(config))
		b := set.Lookup("", "/a.B/C")
		assert.Equal(t, []time.Duration{c.timeout, c.total}, []time.Duration{b.AttemptTimeout, b.Total}, name)
		assert.Equal(t, c.attempts, b.MaxAttempts, name)
		assert.Contains(t, text, c.note, name)
	}

	_, text := imported(t, config)
	assert.NotContains(t, text, "acceptWarnings", "these attempts fit")
	for _, bad := range []string{`"-1s"`, `300`, `"soon"`, `["1s"]`} {
		_, err := policyfile.ImportServiceConfig("config.json", []byte(strings.Replace(config, `"0.3s"`, bad, 1)), "")
		assert.ErrorContains(t, err, "config.json:1: perAttemptRecvTimeout must be", bad)
	}
}

func TestImportNamesTheDependency(t *testing.T) {
	for given, want := range map[string]string{"": "bank.Ledger", "null": "null", "007": "007", `a: "b" #c\`: `a: "b" #c\`, "*é": "*é"} {
		text, err := policyfile.ImportServiceConfig("config.json", []byte(serviceConfig), given)
		require.NoError(t, err)
		assert.Equal(t, []string{want}, parse(t, string(text)).Dependencies())
	}
	_, err := policyfile.ImportServiceConfig("config.json", []byte(serviceConfig), "a\nb")
	assert.ErrorContains(t, err, "printable name")
}

func TestImportNeverPrintsAFileThatWouldNotLoad(t *testing.T) {
	config := `{"methodConfig":[` + numbered(2500, `{"name":[{"service":"s%[1]d"}],"hedgingPolicy":{}},`) + `{}]}`
	_, err := policyfile.ImportServiceConfig("config.json", []byte(config), "")
	assert.ErrorContains(t, err, "would not load: the file is over the limit of 1 MiB")
}

func TestImportRefuses(t *testing.T) {
	for config, says := range map[string]string{
		`{"methodConfig": [`:                  "not valid YAML or JSON",
		`[]`:                                  "must be a mapping",
		entry:                                 "nothing to import",
		`{"retryPolicy": {"maxAttempts": 3}}`: `retryPolicy belongs to a method's config; wrap it as {"methodConfig": [{"name": [{}], "retryPolicy": ...}]}`,
		`{"method_config": []}`:               `grpc-go ignores "method_config", so this config gave it no retries; write methodConfig, and each field in it in camelCase`,
		`[{"serviceConfig": {}}, {"serviceConfig": {}}]`:                                 "has 2 choices of serviceConfig; keep the one",
		`{"methodConfig": [{"name": [{"method": "C"}]}]}`:                                `:1: the method "C" has no service`,
		"{\"methodConfig\": [{\"name\": [{}]},\n{\"name\": [{}]}]}":                      ":2: * is named here and on line 1",
		`{"methodConfig": [{"timeout": 60}]}`:                                            `such as "1.5s", not "60"`,
		`{"methodConfig": [{"timeout": "1s", "Timeout": "2s"}]}`:                         "timeout is given twice",
		`{"methodConfig": [{"retryPolicy": {}, "hedgingPolicy": {}}]}`:                   "cannot stand beside",
		`{"methodConfig": [{"retryPolicy": {"retryableStatusCodes": ["UNAVAILIBLE"]}}]}`: `did you mean "UNAVAILABLE"?`,
		strings.Repeat(" ", 1<<20) + "{}":                                                "over the limit of 1 MiB",
	} {
		_, err := policyfile.ImportServiceConfig("config.json", []byte(config), "")
		assert.ErrorContains(t, err, says)
	}
}

func TestImportTakesAConfigAsItIsFound(t *testing.T) {
	clean, _ := imported(t, serviceConfig)
	for name, config := range map[string]string{
		"a DNS record's choices": `[{"clientLanguage": ["go"], "serviceConfig": ` + serviceConfig + `}]`,
		"the whole record":       `grpc_config=[{"serviceConfig": ` + serviceConfig + `}]`,
		"one choice":             `{"serviceConfig": ` + serviceConfig + `}`,
		"comments": "\uFEFF// The ledger's, from \"ops\".\n" + strings.NewReplacer(
			`"methodConfig": [`, `"methodConfig": [ // see: http://wiki/a,b`, `"timeout": "4s"`, `/* slow: */ "timeout": "4s"`).Replace(serviceConfig),
	} {
		set, _ := imported(t, config)
		assert.Equal(t, clean.Budgets(), set.Budgets(), name)
	}

	text, err := policyfile.ImportServiceConfig("config.json", []byte(`{"methodConfig": [{"name": [{}], "timeout": "1s"}]}`), "")
	require.NoError(t, err)
	assert.Equal(t, []string{"default"}, parse(t, string(text)).Dependencies())
	assert.Contains(t, string(text), "names no service")
}
