//go:build unix

package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	grpcpeer "google.golang.org/grpc/peer"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// minimal does the least that any retrying interceptor must: it sets a timeout and a write's key, and has somewhere to
// read the server's headers, trailers and address from.
func minimal(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, web.AttemptTimeout)
	defer cancel()
	var got struct {
		header, trailer metadata.MD
		peer            grpcpeer.Peer
	}
	if method == rig.Charge {
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", uuid.NewString())
	}
	return invoker(ctx, method, req, reply, cc, append(slices.Clip(opts), grpc.Header(&got.header), grpc.Trailer(&got.trailer), grpc.Peer(&got.peer))...)
}

func writeCall(client testsvc.TestServiceClient) call {
	return func(ctx context.Context) error {
		_, err := client.Charge(ctx, request)
		return err
	}
}

func within() *interceptor.Client { return must(interceptor.New(policy.Within(web.Total))) }

// withDeadline gives each call a deadline of its own. It is later than web's AttemptTimeout, and earlier than Total.
func withDeadline(c call) call {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		return c(ctx)
	}
}

// minimalStream only gives a stream a timeout. It uses a timer as a retrying interceptor must, since a deadline could
// not be lifted once a response has come.
func minimalStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(web.AttemptTimeout, cancel)
	return streamer(ctx, desc, cc, method, append(slices.Clip(opts), grpc.OnFinish(func(error) {
		timer.Stop()
		cancel()
	}))...)
}

// BenchmarkProcessorTime measures whole calls, with the client and the server in this process. Each iteration is a
// round in which every variant takes a turn. It reports the median of each variant's time over the first variant's.
func BenchmarkProcessorTime(b *testing.B) {
	for _, network := range []struct {
		name  string
		serve func(rig.TB, testsvc.TestServiceServer, ...grpc.ServerOption) *rig.Server
	}{{"bufconn", rig.Serve}, {"TCP", rig.ServeTCP}} {
		bare := network.serve(b, new(rig.Service))
		signalling := network.serve(b, new(rig.Service), must(interceptor.NewServer()).ServerOptions()...)
		for _, shape := range []struct {
			name     string
			variants []variant
		}{
			{"within", []variant{
				{"middleware", withDeadline(unaryCall(bare.Client(b, middlewareDial(web)...)))},
				{"client", withDeadline(unaryCall(bare.Client(b, within().DialOptions()...)))},
				{"both", withDeadline(unaryCall(signalling.Client(b, within().DialOptions()...)))},
			}},
			{"read", []variant{
				{"minimal", unaryCall(bare.Client(b, grpc.WithChainUnaryInterceptor(minimal)))},
				{"client", unaryCall(bare.Client(b, ours().DialOptions()...))},
				{"both", unaryCall(signalling.Client(b, ours().DialOptions()...))},
			}},
			{"write", []variant{
				{"minimal", writeCall(bare.Client(b, grpc.WithChainUnaryInterceptor(minimal)))},
				{"client", writeCall(bare.Client(b, keyed().DialOptions()...))},
				{"both", writeCall(signalling.Client(b, keyed().DialOptions()...))},
			}},
			{"stream", []variant{
				{"bare", streamCall(bare.Client(b))},
				{"minimal", streamCall(bare.Client(b, grpc.WithChainStreamInterceptor(minimalStream)))},
				{"client", streamCall(bare.Client(b, ours().DialOptions()...))},
				{"both", streamCall(signalling.Client(b, ours().DialOptions()...))},
			}},
		} {
			for _, callers := range []int{1, 32} {
				b.Run(fmt.Sprintf("%s/%s/callers=%d", shape.name, network.name, callers), func(b *testing.B) { compareTime(b, shape.variants, callers) })
			}
		}
	}
}

// BenchmarkProcessorTimeOverHTTP does the same for a GET over loopback TCP, against go-retryablehttp.
func BenchmarkProcessorTimeOverHTTP(b *testing.B) {
	for _, callers := range []int{1, 32} {
		variants := httpVariantsOverTCP(b)
		variants[0], variants[1] = variants[1], variants[0]
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) { compareTime(b, variants, callers) })
	}
}

func compareTime(b *testing.B, variants []variant, callers int) {
	ratios := make([][]float64, len(variants))
	for b.Loop() {
		took := make([]time.Duration, len(variants))
		for _, i := range rand.Perm(len(variants)) {
			took[i] = timeTurn(b, variants[i].call, callers)
		}
		for i := range variants {
			ratios[i] = append(ratios[i], float64(took[i])/float64(took[0]))
		}
	}
	b.ReportMetric(0, "ns/op") // A round's length says nothing.
	for i, v := range variants[1:] {
		sorted := slices.Sorted(slices.Values(ratios[i+1]))
		b.ReportMetric(sorted[len(sorted)/2], v.lib+"/"+variants[0].lib)
	}
}

// turn is how many calls a variant makes in a round. That is enough for it to pay for its own garbage.
const turn = 1600

// timeTurn returns the processor time that the calls took, in the program and in the kernel.
func timeTurn(b *testing.B, c call, callers int) time.Duration {
	used := func() time.Duration {
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := used()
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			// A real caller's context can be cancelled, which costs each context that derives from it.
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			for range turn / callers {
				if err := c(ctx); err != nil {
					b.Error(err)
				}
			}
		})
	}
	wg.Wait()
	return used() - before
}
