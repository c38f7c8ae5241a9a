package bench

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

const (
	plotLeft, plotWidth = 250, 640
	plotTop, bandHeight = 86, 78
	bandGap, tick       = 12, 10
)

const plotStyle = `<style>
path{fill:none;stroke-linecap:round;stroke-width:4.5;stroke-opacity:.6}
path.peer{stroke:#6e7781}path.ours{stroke:#0969da}path.harmed{stroke:#cf222e;stroke-width:8;stroke-opacity:1}
line{stroke:#d1d9e0}line.zero{stroke:#59636e}.middle{text-anchor:middle}
@media (prefers-color-scheme:dark){path.peer{stroke:#9198a1}path.ours{stroke:#4493f8}path.harmed{stroke:#f85149}line{stroke:#3d444d}}
</style>
`

// plot draws a band for each library, with a dot for each world. A dot's place across the band is the points gained.
// Its height only spreads the dots out, and is the same for one world in every band.
func plot(standings []standing) string {
	least, most := float64(-tick), float64(tick)
	for _, s := range standings {
		least, most = min(least, slices.Min(s.gains)), max(most, slices.Max(s.gains))
	}
	least, most = tick*math.Floor(least/tick), tick*math.Ceil(most/tick)
	x := func(points float64) float64 { return plotLeft + plotWidth*(points-least)/(most-least) }
	bottom := plotTop + len(standings)*(bandHeight+bandGap)

	var b strings.Builder
	title := fmt.Sprintf("Gain or loss against no retries, in %d random systems", standings[0].worlds)
	b.WriteString(openSVG(plotLeft+plotWidth+2*margin, bottom+margin, title) + plotStyle)
	fmt.Fprintf(&b, `<text class="title" x="%d" y="30">%s</text>`+"\n", margin, title)
	fmt.Fprintf(&b, `<text class="unit" x="%d" y="48">Each dot is a system, placed by the percentage points of its calls that the library saved or lost. Large red dots lost over %d.</text>`+"\n", margin, harm)
	for points := least; points <= most; points += tick {
		class, label := "grid", fmt.Sprintf("%+.0f", points)
		if points == 0 {
			class, label = "zero", "0"
		}
		fmt.Fprintf(&b, `<line class="%s" x1="%.0[2]f" x2="%.0[2]f" y1="%d" y2="%d"/><text class="unit middle" x="%.0[2]f" y="%[5]d">%s</text>`+"\n",
			class, x(points), plotTop-6, bottom, plotTop-12, label)
	}
	for row, s := range standings {
		top, class := plotTop+row*(bandHeight+bandGap), "peer"
		if s.ours {
			class = "ours"
		}
		fmt.Fprintf(&b, `<text class="title" x="%d" y="%d">%s</text>`, margin, top+26, html.EscapeString(s.name))
		fmt.Fprintf(&b, `<text class="unit" x="%d" y="%d">mean %+.1f points, %.2f× the load</text>`, margin, top+44, s.mean(s.gain), s.mean(s.load))
		fmt.Fprintf(&b, `<text class="unit" x="%d" y="%d">lost over %d points in %d</text>`+"\n", margin, top+62, harm, len(s.losses))
		var dots, harmed strings.Builder
		for i, gain := range s.gains {
			into := &dots
			if gain < -harm {
				into = &harmed
			}
			fmt.Fprintf(into, "M%.1f %dh0", x(gain), top+i*bandHeight/len(s.gains))
		}
		fmt.Fprintf(&b, `<path class="%s" d="%s"/>`+"\n"+`<path class="harmed" d="%s"/>`+"\n", class, &dots, &harmed)
	}
	return b.String() + "</svg>\n"
}
