package rig

import "runtime"

// LiveHeap returns the number of bytes on the heap that are still in use.
func LiveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // What a sync.Pool holds survives the first collection.
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
