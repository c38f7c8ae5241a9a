package rig

import "runtime/debug"

// CollectLessOften is for the TestMain of a package that makes many calls. Its tests keep little memory and
// discard much, so by default the garbage collector would take about a fifth of their time.
func CollectLessOften() {
	debug.SetGCPercent(400)
	// The limit is for the few tests that do keep much, since the race detector multiplies what they use.
	debug.SetMemoryLimit(512 << 20)
}
