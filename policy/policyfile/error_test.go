package policyfile_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func TestEachMistakeGetsOneMessageWithItsPlaceAndMend(t *testing.T) {
	const methods = entry + "    methods:\n"
	for _, c := range []struct {
		name, text string
		line       int
		says       string
	}{
		{"misspelt field", entry + "    maxAtempts: 2", 5, `unknown field "maxAtempts"; did you mean "maxAttempts"?`},
		{"field without its unit", entry + "    timeout: 800", 5, `did you mean "timeoutMs"?`},
		{"Go's name", entry + "    attemptTimeout: 800", 5, `did you mean "timeoutMs"?`},
		{"foreign field", entry + "    jitter: 1", 5, "use one of: dependency, callPath"},
		{"top-level field", entry + "limit: {}", 5, `did you mean "limits"?`},
		{"allowance's field", entry + "    allowance: {token: 3}", 5, `did you mean "allowance.tokens"?`},
		{"no space", methods + "      /a.B/C: {safety:keyed}", 6, "put a space after the colon"},
		{"rule not indented", methods + "    /a.B/C: {}", 6, `one level under "methods:"`},
		{"unknown code", entry + "    retryOn:\n      - ABORTED\n      - UNAVAILBLE", 7, `unknown status code "UNAVAILBLE"; did you mean "UNAVAILABLE"?`},
		{"HTTP code", entry + "    retryOn: 503", 5, "list it in retryStatuses"},
		{"number that is no code", entry + "    retryOn: 99", 5, "use one of: CANCELLED, UNKNOWN"},
		{"status that is no error", entry + "    retryStatuses: [503, 302]", 5, `from 400 to 599, such as 503, 502-504 or 5xx, not "302"`},
		{"class of statuses", entry + "    retryStatuses: 3xx", 5, "such as 503, 502-504 or 5xx"},
		{"range backwards", entry + "    retryStatuses: [504-502]", 5, "such as 503, 502-504 or 5xx"},
		{"misspelt HTTP method", methods + "      PSOT /v1/a: {}", 6, `unknown HTTP method "PSOT"; use one of: GET`},
		{"path alone", methods + "      /v1/a/b: {}", 6, "for HTTP, put a method or ANY before the path"},
		{"URL", methods + "      GET https://a.example/b: {}", 6, "write only its path"},
		{"query", methods + "      GET /a?b=1: {}", 6, "with no query or escape"},
		{"malformed wildcard", methods + "      GET /a/{id}.json: {}", 6, "must be a whole segment"},
		{"wildcard in a flow mapping", entry + "    methods: {POST /a/{id}/b: {safety: keyed}}", 5, "put quotes around a rule that has a wildcard"},
		{"renamed wildcard", methods + "      GET /a/{x}: {}\n      GET /a/{y}: {}", 7, "matches the same requests as GET /a/{x} on line 6"},
		{"placeholder with a colon", methods + "      GET /a/:id/b: {}", 6, "{name} for any one segment"},
		{"placeholder in angle brackets", methods + "      GET /a/<id>: {}", 6, "{name} for any one segment"},
		{"gRPC codes for HTTP", methods + "      GET /a: {retryOn: [ABORTED]}", 6, "does nothing for HTTP requests; use retryStatuses"},
		{"stream setting for HTTP", methods + "      GET /a: {longLived: true}", 6, "does nothing for HTTP requests; remove it"},
		{"duplicate request", methods + "      GET /a: {}\n      get   a: {}", 7, "GET /a already has a rule on line 6"},
		{"OK", entry + "    retryOn: [OK]", 5, "holds OK, which is no failure; remove it"},
		{"unknown safety", entry + "    safety: idempotant", 5, `did you mean "idempotent"?`},
		{"unknown call path", strings.Replace(entry, "request", "reqest", 1), 4, `did you mean "web request"? (a name of your own needs a preset`},
		{"unknown preset", entry + "    preset: batch", 5, `unknown preset "batch"; use one of: web request`},
		{"no call path", "version: 1\nbudgets:\n  - dependency: a", 3, "no callPath; add one"},
		{"no dependency", "version: 1\nbudgets:\n  - callPath: web request", 3, "no dependency; add the name"},
		{"control characters", strings.Replace(entry, "ledger", `"a\e[2J"`, 1), 3, `not "a\x1b[2J"`},

		{"duplicate entry", entry + "  - {dependency: ledger, callPath: Web_Request}", 5, `already has an entry for "web request" on line 3; join the two`},
		{"duplicate field", entry + "    factor: 2\n    factor: 3", 6, "here and on line 5; remove one"},
		{"duplicate method", methods + "      /a.B/C: {}\n      a.B/C: {}", 7, "/a.B/C already has a rule on line 6; join the two"},
		{"dotted method", methods + "      a.B.C: {}", 6, `malformed method "a.B.C"; write /pkg.Service/Method, or /pkg.Service/* for a whole service`},
		{"star inside", methods + "      /a.*/Get: {}", 6, "or the start of one and then *"},
		{"empty rule", methods + "      /a.B/C:", 6, "/a.B/C is empty; give it a mapping"},
		{"list of rules", methods + "      - /a.B/C: {}", 5, "not a list"},
		{"allowance in a rule", methods + "      /a.B/C: {allowance: {tokens: 3}}", 6, "move it to the entry"},

		{"unit", entry + "    timeoutMs: 3s", 5, `timeoutMs is "3s", but takes whole milliseconds in plain digits, so write 3000`},
		{"nothing follows from it", entry + "    timeoutMs: 800 ms\n    totalBudgetMs: 1000", 5, "so write 800"},
		{"grouped by a point", entry + "    timeoutMs: 1.000", 5, "such as 1500"},
		{"grouped by a comma", entry + "    timeoutMs: 1,000", 5, "such as 1500"},
		{"overflow", entry + "    totalBudgetMs: 9223372036855", 5, "must be 0 to 9223372036854"},
		{"fraction", entry + "    maxAttempts: 2.5", 5, "a whole number"},
		{"NaN", entry + "    factor: NaN", 5, "must be a number"},
		{"not a boolean", entry + "    longLived: maybe", 5, "must be true or false"},
		{"no value", entry + "    timeoutMs:", 5, "timeoutMs is empty"},
		{"zero is no default", entry + "    allowance: {perSuccess: 0}", 5, "leave it out to get the default"},
		{"long name", strings.Replace(entry, "ledger", strings.Repeat("x", 513), 1), 3, "limit of 512 bytes"},

		{"range", methods + "      /a.B/C: {}\n    maxAttempts: 9", 7, "maxAttempts must be 1 to 8"},
		{"small allowance", entry + job + "    allowance: {tokens: 1}", 7, "allowance.tokens must be"},
		{"against the preset", entry + "    totalBudgetMs: 1000", 5, "timeoutMs comes from the web request preset, so set it too"},
		{"against the entry", entry + "    totalBudgetMs: 2000\n    methods:\n      /a.B/C: {timeoutMs: 2500}", 7, "totalBudgetMs is on line 5"},
		{"attempts with no room", entry + "    maxAttempts: 1\n    timeoutMs: 5000\n    methods:\n      /a.B/C: {maxAttempts: 2}", 8, "must be less than totalBudgetMs"},
		{"late hedge", entry + "    hedgeAfterMs: 1500", 5, "must be less than timeoutMs"},

		{"hedged write", methods + "      /a.B/C: {safety: keyed, hedgeAfterMs: 5}", 6, "only for idempotent methods, and safety is keyed on line 6"},
		{"write on another path", methods + "      /a.B/C: {hedgeAfterMs: 5}\n" + job + "    methods: {/a.B/C: {safety: unsafe}}", 6, "safety is unsafe on line 9"},
		{"rules' safety", methods + "      /a.B/C: {safety: keyed}\n" + job + "    methods: {/a.B/C: {safety: unsafe}}", 9, "safety is unsafe here and keyed on line 6"},
		{"entries' safety", entry + "    safety: keyed\n" + job + "    safety: unsafe", 8, "safety is unsafe here and keyed on line 5"},
		{"true, then false", methods + "      /a.B/C: {longLived: true}\n" + job + "    methods: {/a.B/C: {longLived: false}}", 9, "false here and true on line 6"},
		{"false, then true", methods + "      /a.B/C: {longLived: false}\n" + job + "    methods: {/a.B/C: {longLived: true}}", 9, "true here and false on line 6"},
		{"false under a pattern", methods + "      /a.B/C: {longLived: false}\n" + job + "    methods: {/a.B/*: {longLived: true}}", 6, "false here, but true on line 9"},
		{"false under an entry", methods + "      /a.B/C: {longLived: false}\n    longLived: true", 6, "false here, but true on line 7"},
		{"two allowances", entry + "    allowance: {tokens: 5}\n" + job + "    allowance: {tokens: 6}", 8, "6 here and 5 on line 5"},

		{"entry over a limit", methods + "      /a.B/C: {}\n    maxAttempts: 4\nlimits: {maxAttempts: 3}", 7, "maxAttempts is 4, over the limit of 3 on line 8; lower it"},
		{"rule over a limit", methods + "      /a.B/C: {timeoutMs: 1501}\nlimits: {timeoutMs: 1500}", 6, "timeoutMs is 1501, over the limit of 1500"},
		{"preset over a limit", entry + "limits: {totalBudgetMs: 4000}", 3, "5000 in the web request preset, over the limit of 4000 on line 5; set it in this entry"},
		{"limit of zero", entry + "limits: {maxAttempts: 0}", 5, "remove it to have none"},

		{"newer version", "version: 2\nbudgets: 7\nnovelty: 1", 1, "version 2, and this program reads only version 1; upgrade"},
		{"older version", strings.Replace(entry, "1", "0", 1), 1, "version must be 1"},
		{"no version", entry[len("version: 1\n"):], 1, `start the file with "version: 1"`},
		{"no budgets", "version: 1", 1, "budgets is missing"},
		{"no entries", "version: 1\nbudgets:", 2, "budgets is empty"},
		{"switch not indented", entry + "retriesOff: true", 5, "it belongs in an entry of budgets, so indent it"},
		{"observing one method", methods + "      /a.B/C: {observe: true}", 6, "move it to the entry"},
		{"entries' observe", entry + "    observe: true\n" + job + "    observe: false", 8, "observe is false here and true on line 5"},
		{"server's observe", entry + "observe: maybe", 5, "observe must be true or false"},
		{"limits file", "version: 1\nlimits: {maxAttempts: 3}", 1, "budgets is missing, so this looks like a limits file"},
		{"own exceptions", entry + "allow: {ledger: [final-codes]}", 5, "only a limits file can grant exceptions"},
		{"service config", `{"methodConfig": []}`, 1, "retrybudget import"},
		{"prose", "hello", 1, "the file must be a mapping"},
		{"empty", "# nothing\n", 0, "the file is empty"},
		{"two documents", entry + "---\n" + entry, 5, "a second document"},
		{"tab", "version: 1\nbudgets:\n\t- dependency: a", 3, "indent with spaces"},
		{"no-break space", strings.Replace(entry, " ", "\u00A0", 1), 1, "replace the no-break space"},
		{"slashes", "{\n// why\nversion: 1\n}", 2, "start a comment with #"},
		{"fence", "```yaml\n" + entry + "```", 1, "remove the Markdown fence"},
		{"lone star", methods + "      *: {}", 6, `write a lone * as "*"`},
		{"Latin-1", "# caf\xe9 au lait\n" + entry, 1, "save the file as UTF-8"},
		{"indentation", entry + job + "   timeoutMs: 5\n    maxAttempts: 2", 7, "check the indentation"},
		{"open list", entry + "    retryOn: [ABORTED\n    maxAttempts: 2", 5, "did not find expected ',' or ']'"},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := policyfile.Parse("retry.yaml", []byte(c.text+"\n"))
			all := errorsIn(t, err)
			require.Len(t, all, 1, "%v", err)
			assert.Equal(t, c.line, all[0].Line, "%v", err)
			assert.Contains(t, all[0].Message, c.says)
		})
	}
}

func TestAllErrorsComeAtOnceInOrder(t *testing.T) {
	_, err := policyfile.Parse("a\nb.yaml", []byte(entry+"    maxAttempts: 0\n    safety: x\n"+job+"    y: 1\n"))
	require.Error(t, err)
	lines := strings.Split(err.Error(), "\n")
	require.Len(t, lines, 3)
	for i, place := range []string{":5: ", ":6: ", ":9: "} {
		assert.True(t, strings.HasPrefix(lines[i], `"a\nb.yaml"`+place), lines[i])
	}
}
