package bench

import (
	"fmt"
	"strings"

	"github.com/retrybudget/retrybudget/internal/testkit/world"
)

// A world harms a library if that succeeds this many points less often than no retries do.
const harm, severeHarm = 3, 10

// A standing adds up one library's results. Each world counts the same, however many calls it has.
type standing struct {
	name                         string
	ours                         bool
	worlds, severe, repeated     int
	success, gain, load, highest float64
	// gains holds the points gained in each world, in the order of their seeds.
	gains []float64
	// losses describes the worlds that harm it.
	losses []string
}

func (s *standing) add(w world.World, got, alone world.Result) {
	gain := got.Success() - alone.Success()
	s.worlds, s.gains = s.worlds+1, append(s.gains, gain)
	s.success, s.gain, s.load = s.success+got.Success(), s.gain+gain, s.load+got.Load()
	s.highest, s.repeated = max(s.highest, got.Load()), s.repeated+got.Repeated
	if gain < -harm {
		s.losses = append(s.losses, fmt.Sprintf("%.1f%% against %.1f%% in %v", got.Success(), alone.Success(), w))
	}
	if gain < -severeHarm {
		s.severe++
	}
}

func (s *standing) mean(sum float64) float64 { return sum / float64(max(s.worlds, 1)) }

func standingsTable(standings []standing) string {
	var b strings.Builder
	fmt.Fprintf(&b, "| | Calls that succeed | Points gained | Worlds over %d points worse | Over %d points | Mean load | Highest | Writes repeated |\n", harm, severeHarm)
	b.WriteString("|---|" + strings.Repeat("--:|", 7) + "\n")
	for _, s := range standings {
		fmt.Fprintf(&b, "| %s | %.1f%% | %+.2f | %d | %d | %.2f× | %.2f× | %d |\n",
			s.name, s.mean(s.success), s.mean(s.gain), len(s.losses), s.severe, s.mean(s.load), s.highest, s.repeated)
	}
	return b.String()
}

// duels compares the last library, which is ours, with each peer, and describes the worlds in which a peer wins.
func duels(standings []standing, worlds []world.World) string {
	var b strings.Builder
	ours, peers := standings[len(standings)-1], standings[1:len(standings)-1]
	for _, peer := range peers {
		wins, losses := 0, []string(nil)
		for i, w := range worlds {
			switch lead := ours.gains[i] - peer.gains[i]; {
			case lead > harm:
				wins++
			case lead < -harm:
				losses = append(losses, fmt.Sprintf("  by %.1f in %v\n", -lead, w))
			}
		}
		fmt.Fprintf(&b, "\n%s is over %d points behind %s in %d worlds, and as far ahead in %d:\n%s",
			peer.name, harm, ours.name, wins, len(losses), strings.Join(losses, ""))
	}
	return b.String()
}
