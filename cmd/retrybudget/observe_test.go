package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExplainShowsWhoObserves(t *testing.T) {
	const file = "observe: true\n" + entry + "  - {dependency: mailer, callPath: web request, observe: false}\n"
	ledger, mailer := tool(file, "explain", "-", "ledger", "GET /a").stdout, tool(file, "explain", "-", "mailer").stdout
	assert.Regexp(t, `observe +line 1 +true`, ledger)
	assert.Contains(t, ledger, "Observing:")
	assert.Regexp(t, `observe +line 6 +false`, mailer)
	assert.NotContains(t, mailer, "Observing:")
	assert.Regexp(t, `"observe",\s+"value": true,\s+"source": "file",\s+"line": 1`, tool(file, "explain", "--json", "-", "ledger").stdout)

	whole := tool(file, "explain", "-").stdout
	assert.Contains(t, whole, "ledger, web request (observing, so not enforced)\n")
	assert.Contains(t, whole, "mailer, web request\n")
	assert.Contains(t, whole, "own server observes")
}

func TestAFileWithNoDependenciesIsCheckedAndExplained(t *testing.T) {
	const file = "version: 1\nobserve: true\n"
	assert.Equal(t, exitOK, tool(file, "check", "--strict", "-").code)
	assert.JSONEq(t, `{"ok": true, "problems": [], "serverObserves": true}`, tool(file, "explain", "--json", "-").stdout)
	assert.Equal(t, ran{exitOK, "The file has no dependencies.\n", ""}, tool("version: 1\nbudgets: []", "explain", "-"))
}
