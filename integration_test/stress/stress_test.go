// Package stress_test runs every shape of stream over real TCP, through a proxy that keeps breaking connections.
package stress_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var (
	streams = flag.Int("streams", 1500, "how many streams to run")
	seed    = flag.Uint64("seed", 1, "the seed of the streams and of the proxy's faults")
)

const (
	ms      = time.Millisecond
	callers = 24
	// hangsAfter is far longer than a connection lives. No stream has a deadline of its own.
	hangsAfter = 30 * time.Second
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A mergingCodec does not reset a message before it decodes into it, like those of JSON and vtprotobuf.
type mergingCodec struct{}

func (mergingCodec) Name() string                  { return "proto" }
func (mergingCodec) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }
func (mergingCodec) Unmarshal(data []byte, v any) error {
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(data, v.(proto.Message))
}

// serveUpload counts the messages that come in order. Only a first attempt fills in Bytes, and a trailer
// says which kind answered, so a mixed reply shows. Some first attempts fail after they have replied.
func serveUpload(s testsvc.TestService_UploadServer) error {
	reply := new(testsvc.UploadResponse)
	for {
		req, err := s.Recv()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if reply.Messages++; req.GetSequence() != reply.GetMessages() {
			return status.Errorf(codes.DataLoss, "message %d came as number %d", req.GetSequence(), reply.GetMessages())
		}
	}
	if len(metadata.ValueFromIncomingContext(s.Context(), "grpc-previous-rpc-attempts")) > 0 {
		s.SetTrailer(metadata.Pairs("retried", "1"))
		return s.SendAndClose(reply)
	}
	reply.Bytes = 1
	if err := s.SendAndClose(reply); err != nil || reply.GetMessages()%5 > 0 {
		return err
	}
	return status.Error(codes.Unavailable, "failed after the reply")
}

// A job is one stream. Its shapes return a DataLoss error for any result that is wrong.
type job struct {
	client   testsvc.TestServiceClient
	messages int64
	payload  []byte
}

var shapes = []func(job, context.Context) error{
	job.upload, job.chatInStep, job.chatFromTwoGoroutines,
	func(j job, ctx context.Context) error { return j.watch(ctx) },
	func(j job, ctx context.Context) error {
		return j.watch(ctx, interceptor.Resume(func(req *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
			req.After = last.GetSequence()
			return req, true
		}))
	},
}

func (j job) upload(ctx context.Context) error {
	stream, err := j.client.Upload(ctx)
	if err != nil {
		return err
	}
	for n := int64(1); n <= j.messages && err == nil; n++ {
		err = stream.Send(&testsvc.UploadRequest{Sequence: n, Payload: j.payload})
	}
	reply, err := stream.CloseAndRecv()
	if retried := len(stream.Trailer()["retried"]) > 0; err == nil && (reply.GetMessages() != j.messages || retried == (reply.GetBytes() == 1)) {
		return status.Errorf(codes.DataLoss, "an upload of %d messages, retried %v, got %v", j.messages, retried, reply)
	}
	return err
}

func (j job) watch(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := j.client.Watch(ctx, &testsvc.WatchRequest{Until: j.messages}, opts...)
	if err != nil {
		return err
	}
	return receive(stream.Recv, j.messages, func(int64) {})
}

// chatInStep sends each message only once it has the echo of the last, so a message that is lost hangs it.
func (j job) chatInStep(ctx context.Context) error {
	stream, err := j.client.Chat(ctx)
	if err != nil {
		return err
	}
	return receive(stream.Recv, j.messages, func(next int64) { j.say(stream, next) })
}

func (j job) chatFromTwoGoroutines(ctx context.Context) error {
	stream, err := j.client.Chat(ctx)
	if err != nil {
		return err
	}
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		for n := int64(1); j.say(stream, n); n++ {
			time.Sleep(time.Duration(n%2) * ms)
		}
	})
	return receive(stream.Recv, j.messages, func(int64) {})
}

// say sends message n, or ends the sending after the last. Recv has any error.
func (j job) say(stream testsvc.TestService_ChatClient, n int64) (more bool) {
	if n > j.messages {
		_ = stream.CloseSend()
		return false
	}
	return stream.Send(&testsvc.ChatRequest{Sequence: n, Payload: j.payload}) == nil
}

func receive[T interface{ GetSequence() int64 }](recv func() (T, error), want int64, before func(next int64)) error {
	for n := int64(1); ; n++ {
		before(n)
		switch m, err := recv(); {
		case errors.Is(err, io.EOF) && n == want+1:
			return nil
		case errors.Is(err, io.EOF):
			return status.Errorf(codes.DataLoss, "a clean end after %d of %d messages", n-1, want)
		case err != nil:
			return err
		case m.GetSequence() != n:
			return status.Errorf(codes.DataLoss, "message %d came as number %d", m.GetSequence(), n)
		}
	}
}

func connect(t *testing.T, retries *atomic.Int64) (testsvc.TestServiceClient, *proxy) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	testsvc.RegisterTestServiceServer(server, &rig.Service{OnUpload: serveUpload})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	p := startProxy(t, listener.Addr().String(), rand.New(rand.NewPCG(*seed, 0)))

	retry, err := interceptor.New(policy.Budget{
		Total: 5 * time.Second, AttemptTimeout: 250 * ms, MaxAttempts: 8, BaseDelay: ms, MaxDelay: 20 * ms,
		Safety: policy.Idempotent, ReplayBytes: 100 << 10, Allowance: policy.Allowance{Disabled: true},
	}, interceptor.WithLogger(slog.New(slog.DiscardHandler)), interceptor.WithObserver(policy.Observer{
		OnCall: func(_ context.Context, r policy.Record) { retries.Add(int64(r.Retries)) },
	}))
	require.NoError(t, err)
	conn, err := grpc.NewClient(p.address, retry.DialOptions(
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodec(mergingCodec{})),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: ms, Multiplier: 1, MaxDelay: ms}, MinConnectTimeout: time.Second}),
	)...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return testsvc.NewTestServiceClient(conn), p
}

func TestStreamsThroughABrokenNetwork(t *testing.T) {
	var (
		next, whole, retries atomic.Int64
		wg                   sync.WaitGroup
	)
	client, p := connect(t, &retries)
	for range callers {
		wg.Go(func() {
			for n := next.Add(1); n <= int64(*streams) && !t.Failed(); n = next.Add(1) {
				r := rand.New(rand.NewPCG(*seed, uint64(n)))
				j := job{client, int64(r.IntN(12)), make([]byte, []int{0, 100, 2 << 10, 60 << 10}[r.IntN(4)])}
				ctx, cancel := context.WithCancel(t.Context())
				watchdog := time.AfterFunc(hangsAfter, cancel)
				err := shapes[r.IntN(len(shapes))](j, ctx)
				name := fmt.Sprintf("stream %d: %v", n, err)
				assert.True(t, watchdog.Stop(), "hung: %s", name)
				cancel()
				assert.True(t, slices.Contains([]codes.Code{codes.OK, codes.Unavailable, codes.DeadlineExceeded}, status.Code(err)), name)
				if err == nil {
					whole.Add(1)
				}
			}
		})
	}
	wg.Wait()
	t.Logf("%d streams, %d ended whole, %d retries, %d connections broken", *streams, whole.Load(), retries.Load(), p.broken.Load())
	assert.Greater(t, whole.Load(), int64(*streams/4))
	assert.Positive(t, retries.Load())
}
