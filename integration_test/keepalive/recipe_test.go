package keepalive_test

import (
	"net/http"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
)

func dialWithPings(target string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	retry, err := interceptor.New(policy.Within(5 * time.Second))
	if err != nil {
		return nil, err
	}
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{
		Time:                10 * time.Second, // Ping after this much silence. grpc-go allows no less.
		Timeout:             5 * time.Second,  // Close the connection if the ping gets no answer in this time.
		PermitWithoutStream: true,             // Ping between calls too.
	})
	return grpc.NewClient(target, retry.DialOptions(append(opts, pings)...)...)
}

func serverPingOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{
			MinTime:             5 * time.Second, // This is below the client's Time, to leave a margin.
			PermitWithoutStream: true,
		}),
	}
}

func newHTTPClientWithPings(base *http.Transport) (*http.Client, error) {
	base.HTTP2 = &http.HTTP2Config{
		SendPingTimeout: 10 * time.Second, // Ping after this much silence.
		PingTimeout:     5 * time.Second,  // Close the connection if the ping gets no answer in this time.
	}
	transport, err := httpretry.NewTransport(policy.Within(5*time.Second), base)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: transport}, nil
}
