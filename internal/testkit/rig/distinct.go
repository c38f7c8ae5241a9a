package rig

import "slices"

// Distinct returns the number of different strings in values.
func Distinct(values []string) int { return len(slices.Compact(slices.Sorted(slices.Values(values)))) }
