// Package shop holds the gRPC services of examples/checkout.
package shop
