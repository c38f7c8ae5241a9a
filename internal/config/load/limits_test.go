package load_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCeilingsHoldWhereverAValueComesFrom(t *testing.T) {
	const within = "version: 1\nbudgets:\n  - dependency: ledger\n    preset: within\n    totalBudgetMs: 2000\n"
	limits := limitsOf(t, ceilings)
	for text, says := range map[string]string{
		entry + "    maxAttempts: 8":                                                "team.yaml:5: maxAttempts is 8, over the limit of 3 at org.yaml:3",
		entry + "    maxAttempts: 8\nlimits: {maxAttempts: 8}":                      "team.yaml:5: maxAttempts is 8, over the limit of 3 at org.yaml:3",
		entry + "    maxAttempts: 8\n    acceptWarnings: [many-attempts]":           "team.yaml:5: maxAttempts is 8",
		entry + "    maxAttempts: 8\n    retriesOff: true\nobserve: true":           "team.yaml:5: maxAttempts is 8",
		"x-a: &a {maxAttempts: 8}\n" + entry + "    <<: *a":                         "team.yaml:1: maxAttempts is 8",
		methods + "      /a.B/C: {totalBudgetMs: 10001}":                            "team.yaml:6: totalBudgetMs is 10001, over the limit of 10000 at org.yaml:4",
		methods + "      GET /a/{id}: {timeoutMs: 2001}":                            "team.yaml:6: timeoutMs is 2001, over the limit of 2000 at org.yaml:5",
		entry + "    preset: command line\n    timeoutMs: 9\n    totalBudgetMs: 99": "team.yaml:3: maxAttempts is 4 in the command line preset, over the limit of 3 at org.yaml:3",
		within + "    methods: {/a.B/C: {totalBudgetMs: 9000}}":                     "team.yaml:6: timeoutMs is 8910 in the within preset for this total, over the limit of 2000 at org.yaml:5",
		entry + "  - {dependency: ledger, preset: message handler, timeoutMs: 9}":   "team.yaml:5: totalBudgetMs is 30000 in the message handler preset",
	} {
		all := errorsUnder(t, limits, text)
		require.Len(t, all, 1, text)
		assert.Contains(t, all[0], says)
	}
	assert.Empty(t, errorsUnder(t, limits, entry+"    maxAttempts: 3\n    totalBudgetMs: 10000\n    timeoutMs: 2000"))
	assert.Empty(t, errorsUnder(t, limitsOf(t, noCeilings), entry+"    maxAttempts: 8\n    totalBudgetMs: 9999999"))
}

func TestWhatRemovesTheProtectionNeedsItsException(t *testing.T) {
	byException := map[string]map[string]string{
		"large-allowance": {
			"allowance: {disabled: true}":   "allowance.disabled is true",
			"allowance: {tokens: 50.5}":     "allowance.tokens is 50.5, over the default of 50",
			"allowance: {perSuccess: 0.21}": "allowance.perSuccess is 0.21, over the default of 0.2",
			"allowance: {perSecond: 1}":     "allowance.perSecond is 1, over the default of 0.1",
		},
		"final-codes": {
			"retryOn: [UNAVAILABLE, not_found, 3]":          "retryOn retries the final codes NOT_FOUND, INVALID_ARGUMENT",
			"methods: {/a.B/C: {retryOn: Unimplemented}}":   "the final codes UNIMPLEMENTED",
			"retryStatuses: [404, 503]":                     "retryStatuses retries the final statuses 404,",
			"retryStatuses: 4xx":                            "statuses 400-407, 409-428, 430-498,",
			"methods: {GET /a: {retryStatuses: [500-503]}}": "statuses 501,",
		},
		"all-idempotent": {
			"safety: idempotent":                            "safety is idempotent for the whole dependency",
			"defaultSafety: Idempotent":                     "defaultSafety is idempotent for the whole dependency",
			"methods: {/a.B/*: {safety: idempotent}}":       "safety is idempotent for /a.B/*",
			"methods: {ANY /*: {<<: {safety: idempotent}}}": "safety is idempotent for ANY /*",
		},
	}
	none := limitsOf(t, noCeilings)
	for exception, cases := range byException {
		var others []string
		for other := range byException {
			if other != exception {
				others = append(others, other)
			}
		}
		allowed := limitsOf(t, noCeilings+"allow: {ledger: ["+exception+"]}")
		misses := limitsOf(t, fmt.Sprintf("%sallow:\n  Ledger: [%s]\n  ledger: [%s]", noCeilings, exception, strings.Join(others, ", ")))
		for setting, says := range cases {
			text := entry + "    " + setting + "\n    acceptWarnings: [all-idempotent]\n    retriesOff: true\n    observe: true\nlimits: {}"
			all := errorsUnder(t, none, text)
			require.Len(t, all, 1, setting)
			assert.Regexp(t, `^team\.yaml:5: .*which org\.yaml:2 refuses; .*allow `+exception+` for "ledger"`, all[0])
			assert.Contains(t, all[0], says)

			assert.Empty(t, errorsUnder(t, allowed, text), setting)
			all = errorsUnder(t, misses, text)
			require.Len(t, all, 1, "neither another name nor another exception allows %s", setting)
			assert.Contains(t, all[0], "org.yaml:5 refuses")
		}
	}
}

func TestAnExceptionLiftsNoCeiling(t *testing.T) {
	limits := limitsOf(t, ceilings+"allow: {ledger: [large-allowance, final-codes, all-idempotent]}")
	assert.Len(t, errorsUnder(t, limits, entry+"    maxAttempts: 4"), 1)
}

func TestRefusalsReachEveryEntry(t *testing.T) {
	const later = "  - {dependency: ledger, preset: command line, allowance: {disabled: yes}}\n  - {dependency: mailer, preset: command line, safety: idempotent}"
	all := errorsUnder(t, limitsOf(t, noCeilings), entry+later)
	require.Len(t, all, 2)
	assert.Contains(t, all[0], "team.yaml:5: allowance.disabled")
	assert.Contains(t, all[1], "team.yaml:6: safety")
}

func TestOrdinarySettingsNeedNoException(t *testing.T) {
	limits := limitsOf(t, noCeilings)
	for _, setting := range []string{
		"observe: true", "retriesOff: true", "safety: keyed", "defaultSafety: confirmed",
		"allowance: {tokens: 50, perSuccess: 0.2, perSecond: 0.1, disabled: false}", "allowance: {tokens: 2}",
		"retryOn: [UNAVAILABLE, ABORTED, INTERNAL, RESOURCE_EXHAUSTED]", "retryOn: []", "retryStatuses: [408, 429, 499, 500, 502-504]",
		`methods: {"*": {safety: unsafe}, ANY /*: {maxAttempts: 2}}`,
	} {
		assert.Empty(t, errorsUnder(t, limits, entry+"    "+setting), setting)
	}
}

func TestAnIdempotentRuleMustNameWhatItCovers(t *testing.T) {
	limits := limitsOf(t, noCeilings)
	errorsFor := func(pattern string) []string {
		return errorsUnder(t, limits, fmt.Sprintf("%s      %q: {safety: idempotent}", methods, pattern))
	}
	for _, pattern := range []string{
		"*", "/*", "/b*", "/bank*", "/bank.*", "/bank.v1.Ledger*", "bank.v1.Ledger/*", "/Ledger/*", "/bank.v1.Ledger/P*", "/api/v1*",
		"ANY /*", "post /*", "PATCH /{rest...}", "POST /{a}", "POST /{a}*", "POST /{a}/{b}/{c}", "POST /{a}/{$}",
		"POST /v*", "POST /v1*", "POST /v1/*", "POST /v1/{id}", "POST /v1/c*", "POST /2/*", "POST /2024-06-01/*", "POST /V2beta1/*",
		"POST /ap*", "POST /{tenant}/ap*", "POST /api/*", "POST /api/v1/*", "POST /billing/v1/*", "POST /billing/v*", "POST /rest/api/{version}/*",
		"POST /bank*", "POST /bank.v1.Ledger/*", "ANY /bank.v1.Ledger/{method}", "POST /twirp/bank.v1.Ledger/*", "POST /twirp/bank.*",
	} {
		assert.Len(t, errorsFor(pattern), 1, pattern)
	}
	for _, pattern := range []string{
		"/bank.v1.Ledger/Post", "/a.B/C", "/bank.v1.Ledger/Get*", "/bank.v1.Ledger/Is*", "POST /bank.v1.Ledger/List*", "POST /{service}/Get*",
		"GET /*", "HEAD /{rest...}", "PUT /v1/*", "DELETE /*", "POST /", "POST /{$}", "POST /graphql", "POST /api",
		"POST /search/*", "ANY /v1/reports/*", "POST /v1/search*", "POST /v1/charges/{id}/refund", "POST /{index}/_search",
		"POST /v1/{id}/search.json", "POST /orders/{id}/v2", "POST /v1/videos/*",
	} {
		assert.Empty(t, errorsFor(pattern), pattern)
	}
}
