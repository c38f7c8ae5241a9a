package rig

import (
	"context"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// CallGet calls Get with an empty request, for a test that needs only the error.
func CallGet(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
	_, err := c.Get(ctx, new(testsvc.GetRequest), opts...)
	return err
}

// OnGet makes a handler for Get of a function that only succeeds or fails.
func OnGet(f func(context.Context) error) func(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		return new(testsvc.GetResponse), f(ctx)
	}
}
