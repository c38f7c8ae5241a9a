package rig

import "context"

// Fail returns a function that always returns err, to stand for the work of a handler or of Do.
func Fail(err error) func(context.Context) error { return func(context.Context) error { return err } }
