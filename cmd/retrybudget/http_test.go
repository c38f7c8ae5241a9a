package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExplainSaysWhatAnIdleTimeoutDoesForHTTP(t *testing.T) {
	got := tool(entry+"    methods:\n      GET /a/{id}: {idleTimeoutMs: 300}\n", "explain", "-", "ledger", "GET /a/7")
	assert.Contains(t, got.stdout, "waits 300ms for more of it", got.stderr)
}

func TestAWildcardMayStandForTheMethodsOfAConnectService(t *testing.T) {
	descriptors := descriptorSet(t, "Ledger")
	for path, code := range map[string]int{"{method}": 0, "{rest...}": 0, "{method}/more": 1} {
		got := tool(entry+"    methods:\n      POST /bank.v1.Ledger/"+path+": {}\n", "check", "--descriptors", descriptors, "-")
		assert.Equal(t, code, got.code, got.stdout+got.stderr)
	}
}
