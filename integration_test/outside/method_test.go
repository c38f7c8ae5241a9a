package outside

import (
	"context"
	"errors"
	"io"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// This file lets tests make up services with methods of any name, since metrics tell methods apart by their names.

var errBroken = status.Error(codes.Unavailable, "broken")

// A method handles a unary request, which holds only an id.
type method func(ctx context.Context, id string) error

// register adds a service to s. It answers with errBroken for the error of an HTTP call, which has no status.
func register(s *grpc.Server, service string, methods map[string]method) {
	desc := &grpc.ServiceDesc{ServiceName: service}
	for name, handle := range methods {
		handler := func(_ any, ctx context.Context, decode func(any) error, around grpc.UnaryServerInterceptor) (any, error) {
			req := new(testsvc.GetRequest)
			if err := decode(req); err != nil {
				return nil, err
			}
			return around(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/" + service + "/" + name}, func(ctx context.Context, _ any) (any, error) {
				err := handle(ctx, req.GetId())
				if _, isStatus := status.FromError(err); !isStatus && ctx.Err() == nil {
					err = errBroken
				}
				return new(testsvc.GetResponse), err
			})
		}
		desc.Methods = append(desc.Methods, grpc.MethodDesc{MethodName: name, Handler: handler})
	}
	s.RegisterService(desc, nil)
}

func invoke(ctx context.Context, conn *grpc.ClientConn, fullMethod, id string) error {
	return conn.Invoke(ctx, fullMethod, &testsvc.GetRequest{Id: id}, new(testsvc.GetResponse))
}

// download returns the body of a GET, and takes any status but 200 for an error.
func download(ctx context.Context, transport http.RoundTripper, url string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return "", err
	}
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		err = errors.New(resp.Status)
	}
	return string(body), errors.Join(err, resp.Body.Close())
}
