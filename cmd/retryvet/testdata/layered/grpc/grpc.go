// Package grpc stands in for grpc-go, whose dependencies would be analysed again in each run of the test.
package grpc

func NewServer(...any) {}
