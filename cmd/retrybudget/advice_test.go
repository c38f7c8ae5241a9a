package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

var warningName = regexp.MustCompile(`(?m)^<stdin>:(\d+): warning: .* \[([a-z-]+)\]$`)

func TestWarningsFromDescriptors(t *testing.T) {
	args := []string{"check", "--strict", "--descriptors=" + descriptorSet(t, "Ledger"), "--descriptors=" + descriptorSet(t, "CardsService"), "-"}
	const (
		safe  = "    defaultSafety: confirmed\n"
		cards = "  - {dependency: cards, callPath: web request, defaultSafety: unsafe}\n"
	)
	for added, want := range map[string]struct{ warnings, says string }{
		safe:                   {},
		"    maxAttempts: 1\n": {},
		"":                     {"3 unstated-safety", "/bank.v1.Ledger/Charge, /bank.v1.Ledger/Chat and /bank.v1.Ledger/Upload have no stated safety"},
		"    methods: {/bank.v1.Ledger/Ch*: {safety: keyed}}\n":              {"3 unstated-safety", ": /bank.v1.Ledger/Upload has no stated safety"},
		safe + "  - {dependency: payments, callPath: web request}\n":         {"6 unstated-safety", "/bank.v1.CardsService/Charge"},
		safe + "    methods: {/bank.v1.Ledger/Get: {hedgeAfterMs: 9}}\n":     {},
		safe + "    methods: {/bank.v1.Ledger/*: {hedgeAfterMs: 9}}\n":       {},
		safe + "    hedgeAfterMs: 9\n":                                       {},
		safe + "    methods: {/bank.v1.Ledger/Charge: {hedgeAfterMs: 9}}\n":  {"6 idle-hedge", "Charge is a write"},
		safe + "    methods: {/bank.v1.Ledger/Watch: {hedgeAfterMs: 9}}\n":   {"6 idle-hedge", "Watch is a stream"},
		safe + "    methods: {/bank.v1.CardsService/Get: {}}\n" + cards:      {"6 foreign-service", `bank.v1.CardsService seems to belong to "cards" on line 7`},
		safe + "    methods: {/bank.v1.CardsService/Get: {}}\n":              {},
		"    safety: idempotent\n":                                           {"5 all-idempotent", "/bank.v1.Ledger/Charge"},
		"    defaultSafety: idempotent\n":                                    {"5 all-idempotent", "/bank.v1.Ledger/Charge"},
		`    methods: {"*": {safety: idempotent}}`:                           {"5 all-idempotent", "/bank.v1.Ledger/Charge"},
		safe + "    methods: {/bank.v1.Ledger/Chat: {safety: idempotent}}\n": {},
	} {
		got := tool(entry+added, args...)
		assert.Equal(t, want.warnings, strings.TrimSpace(warningName.ReplaceAllString(got.stdout, "$1 $2")), added)
		assert.Contains(t, got.stdout, want.says)
		assert.Equal(t, want.warnings == "", got.code == exitOK, added)

		if _, name, warned := strings.Cut(want.warnings, " "); warned && !strings.Contains(added, "payments") {
			accepted := tool(entry+"    acceptWarnings: ["+name+"]\n"+added, args...)
			assert.Equal(t, exitOK, accepted.code, accepted.stdout)
		}
	}
}

func TestAcceptingAWarningLeavesTheOthers(t *testing.T) {
	got := tool(entry+`    methods:
      /a.B/C: {maxAttempts: 4, acceptWarnings: [many-attempts]}
      /a.B/D: {maxAttempts: 4, timeoutMs: 10, acceptWarnings: attempts-do-not-fit}
`, "check", "-")
	assert.Equal(t, "6 attempts-do-not-fit\n7 many-attempts\n", warningName.ReplaceAllString(got.stdout, "$1 $2"))
	assert.Contains(t, tool(entry+"    maxAttempts: 4\n", "check", "--json", "-").stdout, `"name": "many-attempts"`)
	assert.Contains(t, tool(entry+"    acceptWarnings: [many-attempt]\n", "check", "-").stdout, `did you mean "many-attempts"?`)
}

func TestHTTPDependencies(t *testing.T) {
	for request, says := range map[string][]string{
		"POST /v1/charges":  {`safety +line 7, POST /v1/charges +keyed`, `retryStatuses +line 5 +\[429, 502-504\]`},
		"post v1/reports/7": {`timeoutMs +line 9, ANY /v1/reports/\* +9000`, `safety +default +unsafe`, "keyed instead if the caller sets Idempotency-Key"},
		"GET /v1/charges":   {`safety +default +idempotent`},
	} {
		got := tool("", "explain", "testdata/http.yaml", "billing", request)
		for _, pattern := range says {
			assert.Regexp(t, pattern, got.stdout, got.stderr)
		}
		assert.NotContains(t, got.stdout, "retryOn")
	}
	assert.Contains(t, tool("", "explain", "testdata/http.yaml", "billing", "/v1/charges").stdout, "This is for gRPC.")
	assert.Contains(t, tool(entry, "explain", "-", "ledger", "GET /").stdout, "[408, 429, 500, 502-504, 507, 509, 512-599]")

	descriptors := "--descriptors=" + descriptorSet(t, "Ledger")
	assert.Equal(t, exitOK, tool("", "check", "--strict", descriptors, "testdata/http.yaml").code, "its paths are no gRPC methods")
	assert.Contains(t, tool(entry+"    methods: {POST /bank.v1.Ledger/Chrage: {}}", "check", descriptors, "-").stdout, `did you mean "Charge"?`)
	assert.Regexp(t, `safety +idempotency_level +idempotent`, tool(entry, "explain", descriptors, "-", "ledger", "POST /bank.v1.Ledger/Get").stdout)
	assert.Contains(t, tool(entry+"    methods: {POST /a: {hedgeAfterMs: 9}}", "check", "-").stdout, "[idle-hedge]")
	assert.Empty(t, tool(entry+"    methods: {GET /a: {hedgeAfterMs: 9}}", "check", "-").stdout)
}
