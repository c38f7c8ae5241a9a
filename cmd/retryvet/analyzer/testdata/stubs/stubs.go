// Code generated for the test that such files are left alone. DO NOT EDIT.

package stubs

import (
	"context"

	"google.golang.org/grpc"
)

func Call(ctx context.Context, conn grpc.ClientConnInterface) (err error) {
	for range 3 {
		if err = conn.Invoke(ctx, "/shop.Shop/Get", nil, nil); err == nil {
			break
		}
	}
	return err
}

func Server() *grpc.Server { return grpc.NewServer() }
