package bench

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
)

// A measure is one figure for each contender. Those with a title are charted.
type measure struct {
	name, title, unit, format string
	contenders                []string
	values                    []float64
}

func (m measure) text(i int) string {
	if math.IsInf(m.values[i], 1) {
		return fmt.Sprintf("over %.0f s", scenario.StallLimit.Seconds())
	}
	return fmt.Sprintf(m.format, m.values[i])
}

func table(contenders []string, results []measure) string {
	var b strings.Builder
	b.WriteString("| |")
	for _, name := range contenders {
		fmt.Fprintf(&b, " %s |", name)
	}
	b.WriteString("\n|---|" + strings.Repeat("--:|", len(contenders)) + "\n")
	for _, m := range results {
		what, _, _ := strings.Cut(m.unit, ";")
		fmt.Fprintf(&b, "| %s: %s |", m.name, what)
		for i := range m.values {
			fmt.Fprintf(&b, " %s |", m.text(i))
		}
		b.WriteString("\n")
	}
	return b.String()
}

const (
	panelWidth, rowHeight = 450, 22
	barLeft, barWidth     = 205, 150
	margin, heading       = 20, 46
)

// The chart brings its own background: an image follows the system's colour scheme, not the page's.
const style = `<style>
text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-size:15px;font-weight:600}.unit{fill:#59636e}
.paper{fill:#fff}rect.peer{fill:#afb8c1}rect.ours{fill:#0969da}text.ours{font-weight:600}
@media (prefers-color-scheme:dark){
text{fill:#f0f6fc}.unit{fill:#9198a1}.paper{fill:#0d1117}rect.peer{fill:#656c76}rect.ours{fill:#4493f8}}
</style>
`

// openSVG begins a picture, up to and including its background.
func openSVG(width, height int, title string) string {
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" height="%[2]d" role="img">`+"\n"+
		"<title>%s</title>\n%s"+`<rect class="paper" width="%[1]d" height="%[2]d" rx="8"/>`+"\n", width, height, html.EscapeString(title), style)
}

// finite draws a stall that never ended at the time for which it was watched.
func finite(value float64) float64 {
	if math.IsInf(value, 1) {
		return scenario.StallLimit.Seconds()
	}
	return value
}

// chart draws a panel of bars for each titled measure, two to a row.
func chart(results []measure) string {
	results = slices.DeleteFunc(slices.Clone(results), func(m measure) bool { return m.title == "" })
	width, height, tops := 2*panelWidth+margin, margin, []int(nil)
	for row := range slices.Chunk(results, 2) {
		tops = append(tops, height)
		height += heading + rowHeight*max(len(row[0].contenders), len(row[len(row)-1].contenders)) + margin
	}

	var b strings.Builder
	b.WriteString(openSVG(width, height, "retrybudget beside other retry libraries"))
	for p, m := range results {
		fmt.Fprintf(&b, `<g transform="translate(%d %d)">`+"\n", margin+p%2*panelWidth, tops[p/2])
		fmt.Fprintf(&b, `<text class="title" y="14">%s</text><text class="unit" y="32">%s</text>`+"\n", html.EscapeString(m.title), html.EscapeString(m.unit))
		for i, name := range m.contenders {
			class, y, length := "peer", heading+i*rowHeight, barWidth*finite(m.values[i])/finite(slices.Max(m.values))
			if strings.HasPrefix(name, "retrybudget") {
				class = "ours"
			}
			fmt.Fprintf(&b, `<text class="%[1]s" y="%[2]d">%[3]s</text><rect class="%[1]s" x="%[4]d" y="%[5]d" width="%.1[6]f" height="14"/>`,
				class, y+12, html.EscapeString(name), barLeft, y, length)
			fmt.Fprintf(&b, `<text class="%s" x="%.1f" y="%d">%s</text>`+"\n", class, barLeft+length+6, y+12, m.text(i))
		}
		b.WriteString("</g>\n")
	}
	return b.String() + "</svg>\n"
}
