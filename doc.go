// Package retrybudget sets up a whole service's retries from one policy file: a client for each dependency, the
// server's side, reloading, logs, metrics and a debug page. It adds no behaviour of its own.
//
// Start with [Open]. docs/platform.md in the repository says how to roll it out to a fleet, first observing and then
// enforcing. A program that wants neither YAML nor OpenTelemetry can use package interceptor or httpretry directly.
package retrybudget
