package bench

import (
	"encoding/xml"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/world"
)

func TestThePlotHasADotForEveryWorldAndMarksThoseThatHarm(t *testing.T) {
	var picture struct {
		Paths []struct {
			Class string `xml:"class,attr"`
			Dots  string `xml:"d,attr"`
		} `xml:"path"`
	}
	require.NoError(t, xml.Unmarshal([]byte(plot([]standing{{name: "a <peer>", worlds: 4, gains: []float64{-20, 0, -3, 60}}})), &picture))
	dots := map[string][]string{}
	for _, p := range picture.Paths {
		dots[p.Class] = strings.Split(p.Dots, "M")[1:]
	}
	// The axis runs from -20 to 60, so a point is 8 pixels wide.
	assert.Equal(t, map[string][]string{"harmed": {"250.0 86h0"}, "peer": {"410.0 105h0", "386.0 125h0", "890.0 144h0"}}, dots)
}

func TestADuelCountsOnlyClearLeads(t *testing.T) {
	worlds := []world.World{world.Draw(1), world.Draw(2), world.Draw(3), world.Draw(4)}
	got := duels([]standing{{}, {name: "peer", gains: []float64{0, 0, 9, 2}}, {name: "ours", gains: []float64{5, 8, 4, 0}}}, worlds)
	assert.Equal(t, "\npeer is over 3 points behind ours in 2 worlds, and as far ahead in 1:\n  by 5.0 in "+worlds[2].String()+"\n", got)
}
