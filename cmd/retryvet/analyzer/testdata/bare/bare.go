package bare

import (
	"context"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"example.com/shop/helpers"
)

func logCalls(ctx context.Context, method string, in, out any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return next(ctx, method, in, out, cc, opts...)
}

func found(ctx context.Context, creds credentials.TransportCredentials) {
	grpc.NewClient("shop", grpc.WithTransportCredentials(insecure.NewCredentials())) // want `^bare: this connection.*Service.Dial`
	grpc.Dial("shop")                                                                // want `bare:`
	grpc.DialContext(ctx, "shop", grpc.WithChainUnaryInterceptor(logCalls))          // want `bare:`
	grpc.NewServer()                                                                 // want `^bare: this server.*ServerOptions`
	grpc.NewServer(grpc.UnaryInterceptor(helpers.Logging()))                         // want `bare:`

	opts := []grpc.DialOption{grpc.WithUserAgent("shop")}
	if creds != nil {
		opts = append(opts, grpc.WithTransportCredentials(creds))
	}
	grpc.NewClient("shop", opts...) // want `bare:`
}

var shared []grpc.DialOption

func more() []grpc.DialOption { return shared }

func extend(*[]grpc.DialOption) {}

func leftAlone(given []grpc.DialOption, one grpc.ServerOption, interceptor grpc.UnaryClientInterceptor) {
	grpc.NewClient("shop", given...)
	grpc.NewClient("shop", shared...)
	grpc.NewClient("shop", append(more(), grpc.WithUserAgent("shop"))...)
	grpc.NewClient("shop", grpc.WithChainUnaryInterceptor(logCalls, interceptor))
	grpc.NewServer(one)
	grpc.NewServer(grpc.UnaryInterceptor(helpers.Delegating))

	var extended []grpc.DialOption
	extend(&extended)
	grpc.NewClient("shop", extended...)

	copied := make([]grpc.DialOption, len(given))
	copy(copied, given)
	grpc.NewClient("shop", copied...)

	_ = &http.Client{}
}
