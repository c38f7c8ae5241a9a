// Package httpretry keeps net/http to the same retry budget as gRPC, and to one layer of retries across both.
// [NewTransport] is for clients and [NewHandler] for servers. Package policy makes their decisions, as it does for
// package interceptor. docs/http.md has recipes for an HTTP API, grpc-gateway and connect-go.
package httpretry
