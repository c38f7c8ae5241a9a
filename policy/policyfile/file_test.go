package policyfile_test

import (
	"encoding/binary"
	"encoding/json"
	"io/fs"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func TestFormat1IsPinned(t *testing.T) {
	file, err := policyfile.Load("testdata/version1.yaml")
	require.NoError(t, err)
	assert.Equal(t, []string{"ledger", "mailer"}, file.Dependencies())

	base := policy.Budget{
		Dependency: "ledger", CallPath: policy.PathWebRequest, Criticality: policy.High,
		Total: 4000 * ms, AttemptTimeout: 900 * ms, MaxAttempts: 3, BaseDelay: 40 * ms, MaxDelay: 600 * ms, Factor: 1.5,
		RetryOn: []codes.Code{codes.Unavailable, codes.Aborted}, ExhaustedNeedsHint: true, HedgeAfter: 50 * ms, ReplayBytes: 4096,
	}
	web, post, get, follow := base, base, base, base
	web.ClientReplayBytes, web.Allowance = 65536, policy.Allowance{Tokens: 20, PerSuccess: 0.5, PerSecond: 0.25, Disabled: true}
	web.DefaultSafety = policy.Confirmed
	post.Method, post.Safety, post.HedgeAfter = "/bank.v1.Ledger/Post", policy.Confirmed, 0
	get.Method, get.Safety, get.AttemptTimeout = "/bank.v1.Ledger/Get*", policy.Idempotent, 250*ms
	follow.Method, follow.LongLived, follow.RetryOn = "/bank.v1.Ledger/Follow", true, []codes.Code{}
	monthEnd, mailer, tool := policy.ScheduledJob(), policy.MessageHandler(), policy.CommandLine()
	monthEnd.Dependency, monthEnd.CallPath = "ledger", "month end"
	monthEnd.ClientReplayBytes, monthEnd.Allowance, monthEnd.DefaultSafety = web.ClientReplayBytes, web.Allowance, web.DefaultSafety
	mailer.Dependency, mailer.Safety, tool.Dependency = "mailer", policy.Unsafe, "mailer"

	assert.Equal(t, []policy.Budget{web, post, get, follow, monthEnd, mailer, tool}, budgets(t, file))
}

// This fails when Budget gains a field that the file cannot set.
func TestEverySettingOfABudgetIsInTheFormat(t *testing.T) {
	all := budgets(t, parse(t, fixture(t)))
	waits := budgets(t, parse(t, "{version: 1, budgets: [{dependency: a, callPath: web request, maxPauseMs: 300, idleTimeoutMs: 30000, retriesOff: true, observe: true, shrinkDelays: true, retryStatuses: [504, 502-503, 503]}]}"))
	assert.Equal(t, []int{502, 503, 504}, waits[0].RetryStatuses)
	assert.Equal(t, []time.Duration{300 * ms, 30 * time.Second}, []time.Duration{waits[0].MaxPause, waits[0].IdleTimeout})
	all = append(all, waits...)
	for _, part := range []func(policy.Budget) reflect.Value{
		func(b policy.Budget) reflect.Value { return reflect.ValueOf(b) },
		func(b policy.Budget) reflect.Value { return reflect.ValueOf(b.Allowance) },
	} {
		for f := range part(all[0]).Type().Fields() {
			set := slices.ContainsFunc(all, func(b policy.Budget) bool { return !part(b).FieldByIndex(f.Index).IsZero() })
			assert.True(t, set, f.Name)
		}
	}
}

func TestFilesAsPeopleSaveAndTypeThem(t *testing.T) {
	clean := fixture(t)
	replace := func(pairs ...string) string {
		for i := 0; i < len(pairs); i += 2 {
			require.Contains(t, clean, pairs[i])
		}
		return strings.NewReplacer(pairs...).Replace(clean)
	}
	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\uFEFF"+clean)))
	require.NoError(t, err)

	for name, text := range map[string]string{
		"BOM":              "\uFEFF" + clean,
		"UTF-16":           string(wide),
		"CRLF":             replace("\n", "\r\n"),
		"no last newline":  strings.TrimSpace(clean),
		"document markers": "---\n" + clean + "...\n---\n",
		"Web Request":      replace("web request", "Web Request", "scheduled job step", "ScheduledJob"),
		"web_request":      replace("web request", "web_request", "command line", "command-line"),
		"no-break space":   replace("web request", "web\u00A0request", "month end", "month\u00A0end"),
		"capitals":         replace("high", "HIGH", "confirmed", "Confirmed", "true", "Yes"),
		"lower-case codes": replace("UNAVAILABLE", "unavailable", "ABORTED", "Aborted"),
		"numeric codes":    replace("UNAVAILABLE", "14", "ABORTED", `"10", aborted`),
		"quoted numbers":   replace("900\n", "\"900\"\n", "1.5", `'1.5'`, "version: 1", `version: "1"`, "true", `"true"`),
		"other numbers":    replace(": 4000", ": 4_000", ": 900\n", ": 9e+02\n", ": 600", ": 600.0", ": 40\n", ": 040\n"),
		"no leading slash": replace("/bank", "bank"),
		"stray spaces":     replace(": ledger", `: " ledger "`, "\n", "  \n"),
		"empty blocks":     clean + "    methods:\n    allowance:\n",
		"merge key":        replace("*read", "{<<: *read}"),
		"merge list":       replace("*read", "{<<: [*read, {timeoutMs: 1, safety: unsafe}]}"),
		"own over merged":  replace("*read", "{timeoutMs: 250, <<: *read}", "  timeoutMs: 250", "  timeoutMs: 1"),
		"scalar anchors":   replace("maxAttempts: 3", "maxAttempts: 3\n    <<: {}", "ledger\n    callPath: web", "&l ledger\n    callPath: web", "ledger\n    callPath: month", "*l\n    callPath: month"),
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, budgets(t, parse(t, clean)), budgets(t, parse(t, text)))
		})
	}

	var tree any
	require.NoError(t, yaml.Unmarshal([]byte(clean), &tree))
	for _, indent := range []string{"", "\t"} {
		data, err := json.MarshalIndent(tree, "", indent)
		require.NoError(t, err)
		text := strings.ReplaceAll(string(data), "/", `\/`)
		assert.ElementsMatch(t, budgets(t, parse(t, clean)), budgets(t, parse(t, text)), "JSON")
	}
}

func TestFirstEntryIsTheDefaultCallPath(t *testing.T) {
	set := ledger(t, "version: 1\nbudgets:\n"+job+"  - {dependency: ledger, callPath: web request}\n")
	assert.Equal(t, policy.PathScheduledJob, set.Lookup("", "/a.B/C").CallPath)
	assert.Equal(t, policy.PathScheduledJob, set.Lookup(policy.PathCommandLine, "/a.B/C").CallPath)
	assert.Equal(t, policy.PathWebRequest, set.Lookup(policy.PathWebRequest, "/a.B/C").CallPath)
}

func TestSafetyAndLongLivedDescribeTheMethod(t *testing.T) {
	set := ledger(t, entry+`    safety: unsafe
    longLived: false
    methods:
      /a.B/Get*: {safety: idempotent}
      /a.B/GetSlow: {timeoutMs: 1600}
      /a.B/Post: {timeoutMs: 700}
      /a.B/Follow: {longLived: true}
`+job+`    methods:
      /a.B/Post: {safety: confirmed}
      /a.B/Follow: {maxAttempts: 2}
`)
	for _, path := range []policy.CallPath{policy.PathWebRequest, policy.PathScheduledJob} {
		assert.Equal(t, policy.Idempotent, set.Lookup(path, "/a.B/GetSlow").Safety, "the entry's safety is not copied over a wider rule's")
		assert.Equal(t, policy.Confirmed, set.Lookup(path, "/a.B/Post").Safety, "nor into a conflict with another call path's")
		assert.Equal(t, policy.Unsafe, set.Lookup(path, "/a.B/Other").Safety)
		assert.True(t, set.Lookup(path, "/a.B/Follow").LongLived)
		assert.False(t, set.Lookup(path, "/a.B/Post").LongLived)
	}
}

func TestInheritedHedgeNeverMakesARuleWrong(t *testing.T) {
	set := ledger(t, entry+`    hedgeAfterMs: 50
    methods:
      /a.B/Post: {safety: confirmed}
      /a.B/Void: {maxAttempts: 2}
      /a.B/Ping: {timeoutMs: 20}
      /a.B/List: {safety: idempotent, hedgeAfterMs: 0}
      /a.B/Get: {safety: idempotent}
`+job+"    methods: {/a.B/Void: {safety: unsafe}}\n")
	for _, method := range []string{"Post", "Void", "Ping", "List"} {
		assert.Zero(t, set.Lookup("", "/a.B/"+method).HedgeAfter, method)
	}
	assert.Equal(t, 50*ms, set.Lookup("", "/a.B/Get").HedgeAfter)
}

func TestAllowanceIsJoinedAcrossEntries(t *testing.T) {
	set := ledger(t, entry+"    allowance: {tokens: 8}\n"+job+"    allowance: {tokens: 8, perSecond: 3}\n")
	assert.Equal(t, policy.Allowance{Tokens: 8, PerSuccess: 0.2, PerSecond: 3}, set.Lookup("", "/a.B/C").Allowance)
}

func TestUnknownDependency(t *testing.T) {
	file := parse(t, fixture(t))
	_, err := file.Dependency("leger")
	assert.EqualError(t, err, `retry.yaml: unknown dependency "leger"; did you mean "ledger"? The choices are: ledger, mailer`)
	_, err = file.Dependency("search")
	assert.EqualError(t, err, `retry.yaml: unknown dependency "search"; use one of: ledger, mailer`)

	_, err = parse(t, entry+numbered(99, "  - {dependency: d%[1]d, callPath: web request}\n")).Dependency("leger")
	assert.ErrorContains(t, err, `did you mean "ledger"? The choices are: ledger, d0, `)
	assert.ErrorContains(t, err, "d28 and 70 more")
}

func TestMissingFile(t *testing.T) {
	_, err := policyfile.Load(filepath.Join(t.TempDir(), "retry.yaml"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
}
