// Package outside tests retrybudget against other people's software: Prometheus, proxies and SDKs. It is a
// module of its own, so that users do not inherit those dependencies.
package outside
