package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var update = flag.Bool("update", false, "rewrite the golden files")

const (
	sample = "testdata/retry.yaml"
	entry  = "version: 1\nbudgets:\n  - dependency: ledger\n    callPath: web request\n"
	config = `{"methodConfig": [{"name": [{"service": "bank.v1.Ledger"}], "timeout": "2s",
  "retryPolicy": {"initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`
)

type ran struct {
	code           int
	stdout, stderr string
}

func tool(stdin string, args ...string) ran {
	var stdout, stderr bytes.Buffer
	code := run(args, strings.NewReader(stdin), &stdout, &stderr)
	return ran{code, stdout.String(), stderr.String()}
}

// descriptorSet writes the test service under a name that this program has not linked.
func descriptorSet(t *testing.T, service string) string {
	t.Helper()
	file := protodesc.ToFileDescriptorProto(descriptor.Service(testsvc.TestService_ServiceDesc.ServiceName).ParentFile())
	file.Package, file.Service[0].Name = new("bank.v1"), &service
	data, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file}})
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "api.binpb")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

// The JSON files pin a promise: a change may add to them, and reword a message, and nothing else.
func TestGoldenOutput(t *testing.T) {
	for name, c := range map[string]struct {
		stdin, args string
		code        int
	}{
		"check.txt":             {entry + "    timeoutMs: 3s\n    retryOn: [unavailible]\n", "check - " + sample + " absent.yaml", 1},
		"check.json":            {entry + "    timeoutMs: 3s\n    maxAttempts: 2\n", "check --json - " + sample, 1},
		"explain.txt":           {"", "explain " + sample + " ledger", 0},
		"explain-write.txt":     {"", "explain " + sample + " ledger bank.v1.Ledger/Charge --call-path Web_Request", 0},
		"explain-hedged.txt":    {"", "explain --call-path webRequest " + sample + " ledger /bank.v1.Ledger/GetBalance", 0},
		"explain.json":          {"", "explain --json --call-path ScheduledJob " + sample + " ledger /bank.v1.Ledger/Charge", 0},
		"explain-file.txt":      {"", "explain " + sample, 0},
		"explain-file.json":     {entry + "    retriesOff: true\n    methods: {/a.B/C: {safety: unsafe}}\n", "explain --json -", 0},
		"explain-http-file.txt": {"", "explain testdata/http.yaml", 0},
		"import.txt":            {config, "import -", 0},
		"import.json":           {config, "import - --json --dependency=ledger", 0},
	} {
		t.Run(name, func(t *testing.T) {
			got, path := tool(c.stdin, strings.Fields(c.args)...), filepath.Join("testdata", name)
			assert.Equal(t, c.code, got.code, got.stderr)
			if *update {
				require.NoError(t, os.WriteFile(path, []byte(got.stdout), 0o600))
			}
			want, err := os.ReadFile(path)
			require.NoError(t, err)
			assert.Equal(t, string(want), got.stdout)
		})
	}
}

func TestWarnings(t *testing.T) {
	for added, says := range map[string]string{
		"":                         "",
		"    preset: command line": "",
		"    timeoutMs: 1536":      "",
		"    timeoutMs: 1537":      ":5: warning: 3 attempts of 1537 ms and their waits can take 5001 ms",
		"    timeoutMs: 4000\n    safety: unsafe":                                     "",
		"    timeoutMs: 4000\n    hedgeAfterMs: 9\n    safety: idempotent":            "",
		"    timeoutMs: 4000\n    hedgeAfterMs: 9\n    defaultSafety: idempotent":     "",
		"    timeoutMs: 4000\n    hedgeAfterMs: 9":                                    ":5: warning: 3 attempts of 4000 ms",
		"    maxAttempts: 4\n    timeoutMs: 9\n    methods: {/a.B/C: {factor: 1}}":    ":5: warning: maxAttempts is 4",
		"    safety: unsafe\n    methods: {/a.B/C: {hedgeAfterMs: 9}}":                ":6: warning: hedgeAfterMs does nothing while safety is unsafe, from line 5",
		"    hedgeAfterMs: 90\n    methods: {/a.B/C: {timeoutMs: 50}}":                ":6: warning: timeoutMs ends an attempt before the hedge on line 5",
		"    hedgeAfterMs: 90\n    methods: {/a.B/C: {timeoutMs: 50, safety: keyed}}": "",
		"  - {dependency: Ledger., callPath: command line}":                           `:5: warning: "Ledger." and "ledger" on line 3 are two dependencies`,
	} {
		got, strict := tool(entry+added, "check", "-"), tool(entry+added, "check", "--strict", "-")
		assert.Equal(t, exitOK, got.code, added)
		if says == "" {
			assert.Equal(t, ran{exitOK, "", "1 file checked: 0 errors, 0 warnings\n"}, strict, added)
			continue
		}
		assert.Contains(t, got.stdout, says)
		assert.Equal(t, "1 file checked: 0 errors, 1 warning\n", got.stderr, added)
		assert.Equal(t, exitProblems, strict.code, added)
	}
}

func TestExplainShowsTheDefaultSafety(t *testing.T) {
	file, set := entry+"    defaultSafety: unsafe\n", descriptorSet(t, "Ledger")
	for method, safety := range map[string]string{
		"": `default +unsafe`, "/bank.v1.Ledger/Charge": `default +unsafe`, "/bank.v1.Ledger/Get": `idempotency_level +idempotent`,
	} {
		got := tool(file, strings.Fields("explain - ledger --descriptors "+set+" "+method)...)
		assert.Regexp(t, `safety +`+safety+`\n +defaultSafety +line 5 +unsafe`, got.stdout)
	}
}

func TestCheckAgainstDescriptors(t *testing.T) {
	ledger, cards := "--descriptors="+descriptorSet(t, "Ledger"), "--descriptors="+descriptorSet(t, "Cards")
	assert.Equal(t, exitOK, tool("", "check", ledger, sample).code)

	text := entry + `    methods:
      /bank.v1.Ledger/Chrage: {}
      /bank.v1.Ledger/Uplod*: {}
      /bank.v1.Ledger/Up: {}
      /mail.Outbox/*: {}
      /bank.v1.Card/Get: {}
      /bank.v1.Cards/Get: {}
      /bank.*: {}
      "*": {}
`
	got := tool(text, "check", ledger, cards, "-")
	assert.Equal(t, exitProblems, got.code)
	assert.Equal(t, `<stdin>:6: /bank.v1.Ledger/Chrage matches no method in the descriptors; did you mean "Charge"?
<stdin>:7: /bank.v1.Ledger/Uplod* matches no method in the descriptors; did you mean "Upload"?
<stdin>:8: /bank.v1.Ledger/Up matches no method in the descriptors; use one of: Charge, Chat, Get, Upload, Watch
<stdin>:9: /mail.Outbox/* matches no method in the descriptors; mend the service's name, or add the descriptor set that has it
<stdin>:10: /bank.v1.Card/Get matches no method in the descriptors; did you mean the service bank.v1.Cards?
`, got.stdout)

	got = tool(entry, "check", "--descriptors", sample, "-")
	assert.Equal(t, exitProblems, got.code)
	assert.Contains(t, got.stdout, "not a binary descriptor set")
}

func TestExplainSaysWhereACallDeparts(t *testing.T) {
	descriptors := "--descriptors=" + descriptorSet(t, "Ledger")
	watch := tool("", "explain", descriptors, sample, "ledger", "/bank.v1.Ledger/Watch").stdout
	assert.Regexp(t, `safety +idempotency_level +idempotent`, watch)
	assert.Regexp(t, `(?s)scheduled job step.*longLived +line 12, /bank.v1.Ledger/Watch +true`, watch)
	assert.Contains(t, watch, "Long-lived:")

	chat := tool("", "explain", descriptors, sample, "ledger", "/bank.v1.Ledger/Chat").stdout
	assert.Regexp(t, `safety +default +keyed`, chat)
	assert.NotContains(t, chat, "idempotency_level")
	assert.Contains(t, chat, "Not hedged")

	assert.Contains(t, tool("", "explain", sample, "ledger", "/bank.v1.Ledger/Upload").stdout, "has failed by 800ms.")
}

func TestImportPassesCheck(t *testing.T) {
	imported := tool(config, "import", "-")
	require.Equal(t, exitOK, imported.code)
	assert.Equal(t, exitOK, tool(imported.stdout, "check", "--descriptors", descriptorSet(t, "Ledger"), "-").code)

	for _, config := range []string{
		config,
		strings.Replace(config, `"initialBackoff"`, `"maxAttempts": 5, "initialBackoff"`, 1),
		`{"methodConfig": [{"name": [{}], "timeout": "2s", "hedgingPolicy": {"maxAttempts": 4, "hedgingDelay": "0.3s"}}]}`,
	} {
		got := tool(tool(config, "import", "-").stdout, "check", "--strict", "-")
		assert.Equal(t, exitOK, got.code, got.stdout)
	}
}

func TestProblemsInTheInput(t *testing.T) {
	for args, says := range map[string]string{
		"explain " + sample + " leger":                                                     `unknown dependency "leger"; did you mean "ledger"?`,
		"explain " + sample + " ledger Charge":                                             `malformed method "Charge"`,
		"explain " + sample + " ledger --call-path=nightly":                                `ledger has no call path "nightly"; use one of: web request, scheduled job step`,
		"explain " + sample + " ledger /a.B/C --descriptors=" + descriptorSet(t, "Ledger"): "/a.B/C matches no method",
		"explain " + sample + " ledger --descriptors=absent":                               "absent: cannot be read",
		"explain testdata ledger":                                                          "testdata: cannot be read",
		"explain -- -x ledger":                                                             "-x: cannot be read",
		"import " + sample:                                                                 "nothing to import",
		"import -":                                                                         "<stdin>: the file is empty",
		"import \x1b[2J":                                                                   `"\x1b[2J": cannot be read`,
	} {
		got := tool("", strings.Fields(args)...)
		assert.Equal(t, exitProblems, got.code, args)
		assert.Empty(t, got.stdout, args)
		assert.Contains(t, got.stderr, says)

		command, rest, _ := strings.Cut(args, " ")
		got = tool("", strings.Fields(command+" --json "+rest)...)
		var o map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(got.stdout), &o), args)
		assert.Len(t, o, 2, args)
		assert.Equal(t, "false", string(o["ok"]), args)
		assert.Contains(t, string(o["problems"]), `"severity": "error"`, args)
	}
}

func TestCommandLine(t *testing.T) {
	for args, says := range map[string]string{
		"":               "Usage:",
		"chek":           `did you mean "check"?`,
		"check":          "it takes FILE...",
		"check --nope f": "-nope",
		"explain":        "it takes FILE [DEPENDENCY [METHOD]]",
		"version 2":      "it takes no arguments",
		"import a b":     "it takes FILE,",
	} {
		got := tool("", strings.Fields(args)...)
		assert.Equal(t, exitUsage, got.code, args)
		assert.Empty(t, got.stdout, args)
		assert.Contains(t, got.stderr, says)
	}
	for args, says := range map[string]string{
		"--help": "exit code", "check -h": "--strict", "help explain": "--call-path NAME", "import f --help": "--dependency NAME",
	} {
		got := tool("", strings.Fields(args)...)
		assert.Equal(t, exitOK, got.code, args)
		assert.Contains(t, got.stdout, says)
	}
}

func TestVersion(t *testing.T) {
	got := tool("", "version")
	assert.Regexp(t, `^retrybudget \S+, built with go1\.\d+\S*; reads policy files of version 1\n$`, got.stdout)
	assert.Equal(t, got, tool("", "--version"))
	assert.Contains(t, tool("", "version", "--json").stdout, `"policyFileVersion": 1`)
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestOutputThatIsLostIsAFailure(t *testing.T) {
	var stderr bytes.Buffer
	assert.Equal(t, exitProblems, run([]string{"import", "-"}, strings.NewReader(config), fullDisk{}, &stderr))
	assert.Contains(t, stderr.String(), "no space left")
}
