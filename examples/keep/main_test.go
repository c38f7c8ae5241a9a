package main

import (
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachRecipeGetsEveryMessageOnce(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), log.New(&out, "", 0)))
	assert.Equal(t, `from now: [101 102 103 104 105 106 107 108 109 110]
subscribe: [21 22 23 24 25 26 27 28 29 30]
scan: [1 2 3 4 5 6 7 8]
download: [1 2 3 4 5 6 7 8]
`, out.String())
}
