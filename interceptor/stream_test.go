package interceptor_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	goleak.VerifyTestMain(m)
}

var quiet = interceptor.WithLogger(slog.New(slog.DiscardHandler))

// dice are one goroutine's part of a seeded case.
type dice struct{ *rand.Rand }

func (d dice) fork() dice { return dice{rand.New(rand.NewPCG(d.Uint64(), 1))} }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// dawdle mostly lets no time pass, since goroutines can only race within one instant.
func (d dice) dawdle() {
	if d.oneIn(3) {
		runtime.Gosched()
	} else if d.oneIn(4) {
		time.Sleep(time.Duration(d.IntN(4)) * 50 * time.Millisecond)
	}
}

// flakyEcho serves one attempt. It holds back its echoes for a while, and may fail at any point.
func flakyEcho(t *testing.T, d dice, s testsvc.TestService_ChatServer) error {
	holdBack, failAt := d.IntN(50), int64(d.IntN(20))
	if d.oneIn(5) {
		_ = s.SendHeader(metadata.MD{}) // the caller may have gone
	}
	var held []*testsvc.ChatRequest
	for n := int64(1); ; n++ {
		if d.dawdle(); n == failAt {
			if d.oneIn(6) {
				<-s.Context().Done()
			}
			return status.Error([]codes.Code{codes.Unavailable, codes.Unavailable, codes.Unavailable, codes.NotFound}[d.IntN(4)], "flaky")
		}
		req, err := s.Recv()
		closed := errors.Is(err, io.EOF)
		if err == nil {
			assert.Equal(t, n, req.GetSequence(), "every attempt receives a prefix of what was sent")
			held = append(held, req)
		} else if !closed {
			return err
		}
		if holdBack--; holdBack < 0 || closed {
			for _, req := range held {
				if err := s.Send(&testsvc.ChatResponse{Sequence: req.GetSequence(), Payload: req.GetPayload()}); err != nil {
					return err
				}
			}
			held = nil
		}
		if closed {
			return nil
		}
	}
}

func TestStreamInvariants(t *testing.T) {
	var completed, retried atomic.Int32
	cases := underrace.Shrink(1000, 400)
	for seed := range cases {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				clean, attempts := chatAtRandom(t, dice{rand.New(rand.NewPCG(uint64(seed), 3))})
				if clean {
					completed.Add(1)
				}
				if clean && attempts > 1 {
					retried.Add(1)
				}
			})
		})
	}
	t.Logf("%d cases ended cleanly, %d of them after a retry", completed.Load(), retried.Load())
	assert.Greater(t, int(completed.Load()), cases/4)
	assert.Greater(t, int(retried.Load()), cases/40)
}

func chatAtRandom(t *testing.T, d dice) (clean bool, attempts int32) {
	budget := policy.WebRequest()
	budget.MaxAttempts, budget.ReplayBytes = 1+d.IntN(8), []int{1000, 100 << 10, 1 << 20}[d.IntN(3)]
	retry, err := interceptor.New(budget, quiet)
	require.NoError(t, err)

	var arrivals, finishes atomic.Int32
	scripts := make(chan dice, budget.MaxAttempts)
	for range budget.MaxAttempts {
		scripts <- d.fork()
	}
	server := rig.Serve(t, &rig.Service{OnChat: func(s testsvc.TestService_ChatServer) error {
		if !assert.LessOrEqual(t, int(arrivals.Add(1)), budget.MaxAttempts) {
			return nil
		}
		return flakyEcho(t, <-scripts, s)
	}})
	// A server that hangs on a committed stream holds it for ever, with or without us.
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	stream, err := server.Client(t, retry.DialOptions()...).Chat(ctx, grpc.OnFinish(func(error) { finishes.Add(1) }))
	require.NoError(t, err)

	var wg sync.WaitGroup
	spawn := func(f func(dice)) { own := d.fork(); wg.Go(func() { f(own) }) }
	messages, abandon := int64(d.IntN(25)), d.oneIn(10)
	spawn(func(d dice) {
		req := &testsvc.ChatRequest{Payload: make([]byte, []int{0, 100, 20 << 10}[d.IntN(3)])}
		for req.Sequence = 1; req.GetSequence() <= messages; req.Sequence++ {
			d.dawdle()
			if err := stream.Send(req); err != nil {
				assert.Same(t, io.EOF, err)
				break
			}
		}
		assert.NoError(t, stream.CloseSend())
	})
	if d.oneIn(3) {
		spawn(func(d dice) {
			d.dawdle()
			_, err := stream.Header()
			assert.NoError(t, err)
		})
	}
	if abandon || d.oneIn(6) {
		spawn(func(d dice) {
			for range d.IntN(30) {
				d.dawdle()
			}
			cancel()
		})
	}
	for n := int64(1); !abandon; n++ {
		d.dawdle()
		reply, err := stream.Recv()
		if err != nil {
			clean = errors.Is(err, io.EOF)
			assert.True(t, !clean || n == messages+1, "a clean end after %d of %d messages", n-1, messages)
			_, isStatus := status.FromError(err)
			assert.True(t, clean || isStatus, "%v", err)
			break
		}
		require.Equal(t, n, reply.GetSequence(), "no duplicate and no gap")
	}
	wg.Wait()
	synctest.Wait()
	assert.Zero(t, retry.ReplayBytes())
	assert.Equal(t, int32(1), finishes.Load())
	return clean, arrivals.Load()
}

// echo returns one round trip on a stream that has committed.
func echo(t testing.TB, opts ...grpc.DialOption) func() {
	stream, err := rig.Serve(t, new(rig.Service)).Client(t, opts...).Chat(t.Context())
	require.NoError(t, err)
	req, reply := new(testsvc.ChatRequest), new(testsvc.ChatResponse)
	roundTrip := func() {
		if err := errors.Join(stream.SendMsg(req), stream.RecvMsg(reply)); err != nil {
			t.Fatal(err)
		}
	}
	roundTrip()
	return roundTrip
}

func BenchmarkCommittedStream(b *testing.B) {
	retry, err := interceptor.New(policy.WebRequest())
	require.NoError(b, err)
	for name, opts := range map[string][]grpc.DialOption{"bare": nil, "retrybudget": retry.DialOptions()} {
		b.Run(name, func(b *testing.B) {
			roundTrip := echo(b, opts...)
			b.ReportAllocs()
			for b.Loop() {
				roundTrip()
			}
		})
	}
}

// An idleStream has no cost of its own, where a transport's allocations vary from run to run.
type idleStream struct{ grpc.ClientStream }

func (idleStream) SendMsg(any) error { return nil }
func (idleStream) RecvMsg(any) error { return nil }

func TestACommittedStreamAllocatesNothing(t *testing.T) {
	retry, err := interceptor.New(policy.WebRequest())
	require.NoError(t, err)
	conn := rig.Serve(t, new(rig.Service)).Dial(t, retry.DialOptions(grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			cs, err := next(ctx, desc, cc, method, opts...)
			return idleStream{cs}, err
		}))...)
	stream, err := testsvc.NewTestServiceClient(conn).Chat(t.Context())
	require.NoError(t, err)
	req, reply := new(testsvc.ChatRequest), new(testsvc.ChatResponse)
	assert.Zero(t, testing.AllocsPerRun(10_000, func() { err = errors.Join(err, stream.SendMsg(req), stream.RecvMsg(reply)) }))
	assert.NoError(t, err)
}

func TestAHooksPanicFreesTheBuffer(t *testing.T) {
	for name, hook := range map[string]interceptor.Option{
		"observer":   interceptor.WithObserver(policy.Observer{OnAttempt: func(context.Context, policy.Record) { panic("bug") }}),
		"classifier": interceptor.WithClassifier(func(error, bool) bool { panic("bug") }),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				retry, err := interceptor.New(policy.WebRequest(), quiet, hook)
				require.NoError(t, err)
				stream, err := rig.Serve(t, &rig.Service{OnChat: func(testsvc.TestService_ChatServer) error {
					time.Sleep(time.Second)
					return status.Error(codes.Unavailable, "down")
				}}).Client(t, retry.DialOptions()...).Chat(t.Context())
				require.NoError(t, err)
				require.NoError(t, stream.Send(new(testsvc.ChatRequest)))
				require.Positive(t, retry.ReplayBytes())

				assert.Panics(t, func() { _, _ = stream.Recv() })
				require.Zero(t, retry.ReplayBytes())
				_, err = stream.Recv()
				assert.Equal(t, codes.Unavailable, status.Code(err))
			})
		})
	}
}
