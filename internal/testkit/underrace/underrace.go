// Package underrace keeps large simulations from slowing the tests under the race detector, which makes them
// about ten times as costly. CI runs every test both with the detector and without, so each still runs at full size.
//
// Use it only where the size serves a figure, such as a share of calls or a load. The feature that the
// simulation measures must still be exercised under the detector, by a smaller run or by another test.
// Where a test's name gives a size, that is the full one.
package underrace

import "testing"

// Skip skips the test if the race detector is on.
func Skip(t testing.TB) {
	t.Helper()
	if enabled {
		t.Skip("this simulation is too large for the race detector; run it without -race")
	}
}

// Shrink returns full, or reduced if the race detector is on. The test's assertions must hold for both.
func Shrink[T any](full, reduced T) T {
	if enabled {
		return reduced
	}
	return full
}
