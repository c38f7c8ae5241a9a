package failover

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAParsedConfigKeepsItsChildWhenItIsMarshaledAndParsedAgain(t *testing.T) {
	const (
		roundRobin   = `{"childPolicy": [{"round_robin": {}}]}`
		leastRequest = `{"childPolicy": [{"least_request_experimental": {"choiceCount": 3}}]}`
		// Parsing drops the unknown field, so it survives only if the child's own text is what is marshaled.
		unknownField = `{"childPolicy": [{"least_request_experimental": {"addedLater": true}}]}`
	)
	for given, want := range map[string]string{
		`{}`:         roundRobin,
		roundRobin:   roundRobin,
		leastRequest: leastRequest,
		unknownField: unknownField,
		`{"child_policy": [{"least_request_experimental": {"choiceCount": 3}}]}`:                      leastRequest,
		`{"childPolicy": [{"unregistered": {}}, {"least_request_experimental": {"choiceCount": 3}}]}`: leastRequest,
	} {
		parsed, err := builder{}.ParseConfig(json.RawMessage(given))
		require.NoError(t, err, given)
		text, err := json.Marshal(parsed)
		require.NoError(t, err, given)
		assert.JSONEq(t, want, string(text), given)

		again, err := builder{}.ParseConfig(text)
		require.NoError(t, err, given)
		assert.Equal(t, parsed.(*config).child.Name(), again.(*config).child.Name(), given)
		assert.Equal(t, parsed.(*config).childConfig, again.(*config).childConfig, given)
	}
}
