package integration_test

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

type (
	watchServer  = testsvc.TestService_WatchServer
	uploadServer = testsvc.TestService_UploadServer
	chatServer   = testsvc.TestService_ChatServer
)

// healthy is the service as the proto file describes it.
var healthy rig.Service

// drain reads a stream to its end. A clean end is no error.
func drain[T interface{ GetSequence() int64 }](recv func() (T, error)) (got []int64, _ error) {
	for {
		m, err := recv()
		if errors.Is(err, io.EOF) {
			return got, nil
		} else if err != nil {
			return got, err
		}
		got = append(got, m.GetSequence())
	}
}

func watch(ctx context.Context, c testsvc.TestServiceClient, until int64, opts ...grpc.CallOption) ([]int64, error) {
	stream, err := c.Watch(ctx, &testsvc.WatchRequest{Until: until}, opts...)
	if err != nil {
		return nil, err
	}
	return drain(stream.Recv)
}

// upload sends n messages, reusing one as callers do.
func upload(ctx context.Context, c testsvc.TestServiceClient, n, size int, opts ...grpc.CallOption) (*testsvc.UploadResponse, error) {
	stream, err := c.Upload(ctx, opts...)
	if err != nil {
		return nil, err
	}
	req := &testsvc.UploadRequest{Payload: make([]byte, size)}
	for range n {
		req.Sequence++
		if err := stream.Send(req); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
	}
	return stream.CloseAndRecv()
}

func sendChat(stream testsvc.TestService_ChatClient, n, size int) error {
	req := &testsvc.ChatRequest{Payload: make([]byte, size)}
	for range n {
		req.Sequence++
		if err := stream.Send(req); err != nil {
			return err
		}
	}
	return stream.CloseSend()
}

func chat(ctx context.Context, c testsvc.TestServiceClient, n int, opts ...grpc.CallOption) ([]int64, error) {
	stream, err := c.Chat(ctx, opts...)
	if err != nil {
		return nil, err
	}
	if err := sendChat(stream, n, 0); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return drain(stream.Recv)
}

func upTo(n int) (sequence []int64) {
	for i := range int64(n) {
		sequence = append(sequence, i+1)
	}
	return sequence
}

// readThenFail is a handler that reads n messages, or all for -1.
func readThenFail[S interface{ Recv() (M, error) }, M any](n int) func(S) error {
	return func(s S) error {
		for i := 0; i != n; i++ {
			if _, err := s.Recv(); err != nil {
				break
			}
		}
		return errDown
	}
}

func onWatch(f func(watchServer) error) func(*testsvc.WatchRequest, watchServer) error {
	return func(_ *testsvc.WatchRequest, s watchServer) error { return f(s) }
}

// shapes makes a call of each streaming shape, and fails unless all three messages were whole.
var shapes = map[string]func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error{
	rig.Watch: func(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
		return whole(watch(ctx, c, 3, opts...))
	},
	rig.Upload: func(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
		reply, err := upload(ctx, c, 3, 10, opts...)
		return whole(upTo(int(reply.GetMessages())), err)
	},
	rig.Chat: func(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
		return whole(chat(ctx, c, 3, opts...))
	},
}

func whole(got []int64, err error) error {
	if err == nil && !assert.ObjectsAreEqual(upTo(3), got) {
		return status.Errorf(codes.DataLoss, "got %v", got)
	}
	return err
}

func TestEveryShapeFollowsTheUnaryRules(t *testing.T) {
	for method, call := range shapes {
		bubble(t, method+" healthy", func(t *testing.T) {
			f := start(t, web())
			require.NoError(t, call(t.Context(), f))
			assert.Equal(t, []string{"stop/ok"}, f.reasons())
			assert.Zero(t, f.Arrivals(method)[0].Deadline, "a stream's timeout is no wire deadline")
		})
		bubble(t, method+" fails, hangs, then works, under one key", func(t *testing.T) {
			f := start(t, web(safety(policy.Keyed)))
			f.Script(method, unavailable, retrytest.Hang())
			require.NoError(t, call(t.Context(), f))
			assert.Equal(t, []string{"retry/retryable", "retry/timeout", "stop/ok"}, f.reasons())
			arrivals := f.Arrivals(method)
			assert.Equal(t, [][]string{nil, {"1"}, {"2"}}, headerOf(arrivals, "grpc-previous-rpc-attempts"))
			assert.Equal(t, 1, distinct(keysOf(arrivals)))
			assert.NotEmpty(t, arrivals[0].Key)
		})
		bubble(t, method+" uses up its attempts", func(t *testing.T) {
			f := start(t, web())
			f.Always(method, unavailable)
			err := call(t.Context(), f, idempotency.Key("order-7"))
			assert.Equal(t, 3, gaveUp(t, err, policy.Escalate, policy.ReasonAttemptsUsed).Attempts)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			assert.Equal(t, []string{"order-7", "order-7", "order-7"}, keysOf(f.Arrivals(method)))
		})
		bubble(t, method+" never outwaits Total", func(t *testing.T) {
			f := start(t, web(func(b *policy.Budget) { b.MaxAttempts = 8 }))
			f.Always(method, retrytest.Hang())
			began := time.Now()
			err := call(t.Context(), f)
			gaveUp(t, err, policy.Escalate, policy.ReasonTimeUsed)
			assert.LessOrEqual(t, time.Since(began), 5*time.Second)
			assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
			assert.ErrorContains(t, err, "LongLived")
		})
		bubble(t, method+" obeys pushback", func(t *testing.T) {
			f := start(t, web())
			f.Script(method, retrytest.PushBack(2*time.Second), retrytest.PushBack(-1))
			gaveUp(t, call(t.Context(), f), policy.Stop, policy.ReasonServerStop)
			arrivals := f.Arrivals(method)
			require.Len(t, arrivals, 2)
			assert.GreaterOrEqual(t, arrivals[1].Time.Sub(arrivals[0].Time), 2*time.Second)
		})
		bubble(t, method+" leaves other errors untouched", func(t *testing.T) {
			f := start(t, web())
			f.Always(method, retrytest.Fail(codes.NotFound))
			assert.EqualError(t, call(t.Context(), f), "rpc error: code = NotFound desc = retrytest: injected fault")
			assert.Len(t, f.Arrivals(method), 1)
		})
		bubble(t, method+" when Unsafe is retried only if never sent", func(t *testing.T) {
			f := start(t, web(safety(policy.Unsafe)))
			f.server.Stop()
			time.AfterFunc(50*ms, f.server.Start)
			f.Always(method, unavailable)
			gaveUp(t, call(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
			assert.Equal(t, []string{"retry/never_sent", "stop/unsafe"}, f.reasons())
			assert.Len(t, f.Arrivals(method), 1)
		})
		bubble(t, method+" pays from the allowance", func(t *testing.T) {
			f := start(t, web())
			outage(t, f)
			f.Always(method, unavailable)
			gaveUp(t, call(t.Context(), f), policy.Escalate, policy.ReasonThrottled)
		})
		bubble(t, method+" ends its wait when cancelled", func(t *testing.T) {
			f := start(t, web())
			f.Always(method, unavailable)
			ctx, cancel := context.WithCancel(t.Context())
			began := time.Now()
			time.AfterFunc(10*ms, cancel)
			assert.Equal(t, codes.Canceled, status.Code(call(ctx, f)))
			assert.Equal(t, 10*ms, time.Since(began))
		})
		bubble(t, method+" gives the caller's options one call", func(t *testing.T) {
			var n atomic.Int32
			f := setup{server: []grpc.ServerOption{grpc.ChainStreamInterceptor(
				func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
					md := metadata.Pairs("attempt", string('0'+n.Add(1)))
					ss.SetTrailer(md)
					if assert.NoError(t, ss.SetHeader(md)); n.Load() == 1 {
						return errDown
					}
					return handler(srv, ss)
				})}}.start(t, web())
			var (
				header, trailer metadata.MD
				to              peer.Peer
				finishes        []error
			)
			require.NoError(t, call(t.Context(), f, grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&to),
				grpc.OnFinish(func(err error) { finishes = append(finishes, err) })))
			assert.Equal(t, []string{"2"}, header["attempt"])
			assert.Equal(t, []string{"2"}, trailer["attempt"])
			assert.NotNil(t, to.Addr)
			assert.Equal(t, []error{nil}, finishes)
		})
	}
}

func TestCommit(t *testing.T) {
	for _, n := range []int64{1, 2} {
		bubble(t, "nothing is retried after a message", func(t *testing.T) {
			f := start(t, web())
			f.service.OnWatch = func(req *testsvc.WatchRequest, s watchServer) error {
				return errors.Join(healthy.Watch(req, s), errDown)
			}
			got, err := watch(t.Context(), f, n)
			assert.Equal(t, upTo(int(n)), got)
			gaveUp(t, err, policy.Stop, policy.ReasonCommitted)
			assert.Len(t, f.Arrivals(rig.Watch), 1)
		})
	}
	bubble(t, "asking for headers first still retries, on one count", func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Watch, unavailable, retrytest.Hang())
		f.service.OnWatch = onWatch(func(s watchServer) error {
			s.SetTrailer(metadata.Pairs("bye", "1"))
			return errors.Join(s.SendHeader(metadata.Pairs("hello", "1")), errDown)
		})
		stream, err := f.Watch(t.Context(), new(testsvc.WatchRequest))
		require.NoError(t, err)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Equal(t, []string{"1"}, header["hello"])

		_, err = stream.Recv()
		assert.Equal(t, 3, gaveUp(t, err, policy.Stop, policy.ReasonCommitted).Attempts)
		assert.Equal(t, []string{"1"}, stream.Trailer()["bye"])
		_, again := stream.Recv()
		assert.Same(t, err, again)
	})
	bubble(t, "no headers from a stream that never answers, and Recv has the status", func(t *testing.T) {
		f := start(t, web())
		f.Always(rig.Watch, unavailable)
		stream, err := f.Watch(t.Context(), new(testsvc.WatchRequest))
		require.NoError(t, err)
		header, err := stream.Header()
		assert.NoError(t, err)
		assert.Nil(t, header)
		_, err = stream.Recv()
		gaveUp(t, err, policy.Escalate, policy.ReasonAttemptsUsed)
	})
	bubble(t, "a rejection during a replay reaches Recv", func(t *testing.T) {
		f := smallWindows.start(t, web()) // else the sender may pass the cap before the failure reaches it
		f.service.OnUpload = inTurn(readThenFail[uploadServer](8), func(uploadServer) error {
			return status.Error(codes.PermissionDenied, "the token expired")
		})
		_, err := upload(t.Context(), f, 1000, 64<<10)
		assert.EqualError(t, err, "rpc error: code = PermissionDenied desc = the token expired")
		assert.Len(t, f.Arrivals(rig.Upload), 2)
	})
	bubble(t, "a reply that comes before the upload ends is kept for the caller", func(t *testing.T) {
		f := start(t, web())
		f.service.OnUpload = func(s uploadServer) error { return s.SendAndClose(&testsvc.UploadResponse{Messages: 42}) }
		reply, err := upload(t.Context(), f, 1000, 16<<10)
		require.NoError(t, err)
		assert.Equal(t, int64(42), reply.GetMessages())
	})
	bubble(t, "a message over the size limit is sent once", func(t *testing.T) {
		f := start(t, web())
		_, err := upload(t.Context(), f, 1, 1000, grpc.MaxCallSendMsgSize(100))
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.Equal(t, []string{"stop/message_size"}, f.reasons())
	})
	bubble(t, "sending after CloseSend is an error", func(t *testing.T) {
		stream, err := start(t, web()).Chat(t.Context())
		require.NoError(t, err)
		require.NoError(t, stream.CloseSend())
		assert.Equal(t, codes.Internal, status.Code(stream.Send(new(testsvc.ChatRequest))))
	})
}

func TestStreamClocks(t *testing.T) {
	bubble(t, "a stream that starts promptly may run past Total", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = onWatch(func(s watchServer) error {
			for _, n := range upTo(3) {
				assert.NoError(t, s.Send(&testsvc.WatchResponse{Sequence: n}))
				time.Sleep(time.Hour)
			}
			return nil
		})
		assert.NoError(t, shapes[rig.Watch](t.Context(), f))
	})
	bubble(t, "a slow upload is left alone, and is still retried", func(t *testing.T) {
		f := start(t, web())
		f.service.OnUpload = inTurn(readThenFail[uploadServer](3), healthy.Upload)
		stream, err := f.Upload(t.Context())
		require.NoError(t, err)
		for range 5 {
			require.NoError(t, stream.Send(new(testsvc.UploadRequest)))
			time.Sleep(time.Minute)
		}
		reply, err := stream.CloseAndRecv()
		require.NoError(t, err)
		assert.Equal(t, int64(5), reply.GetMessages())
		assert.Equal(t, []string{"retry/retryable", "stop/ok"}, f.reasons())
	})
	bubble(t, "a Send that flow control holds up waits for the caller's deadline", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.Script(rig.Upload, retrytest.Hang())
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		began := time.Now()
		_, err := upload(ctx, f, 90, 10_000)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.Equal(t, time.Minute, time.Since(began))
		assert.Len(t, f.Arrivals(rig.Upload), 1)
	})
	bubble(t, "an idle bidi stream is left alone", func(t *testing.T) {
		f := start(t, web())
		stream, err := f.Chat(t.Context())
		require.NoError(t, err)
		time.AfterFunc(time.Hour, func() { assert.NoError(t, sendChat(stream, 3, 0)) })
		assert.NoError(t, whole(drain(stream.Recv)))
		assert.Len(t, f.Arrivals(rig.Chat), 1)
	})
	bubble(t, "a caller that is slow to read is not timed out", func(t *testing.T) {
		f := start(t, web())
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 3})
		require.NoError(t, err)
		time.Sleep(time.Hour)
		assert.NoError(t, whole(drain(stream.Recv)))
		assert.Len(t, f.Arrivals(rig.Watch), 1)
	})
	bubble(t, "LongLived waits for a quiet watch", func(t *testing.T) {
		f := start(t, web(func(b *policy.Budget) { b.LongLived = true }))
		f.Script(rig.Watch, unavailable.After(time.Hour), retrytest.Pass().After(time.Hour))
		assert.NoError(t, shapes[rig.Watch](t.Context(), f))
		assert.Equal(t, []string{"retry/retryable", "stop/ok"}, f.reasons())
	})
	bubble(t, "opening has a timeout", func(t *testing.T) {
		f := start(t, web())
		f.server.Stop()
		began := time.Now()
		err := shapes[rig.Watch](t.Context(), f, grpc.WaitForReady(true))
		assert.ErrorContains(t, err, "did not open within")
		assert.LessOrEqual(t, time.Since(began), 5*time.Second)
	})
	bubble(t, "the caller's deadline ends a committed stream", func(t *testing.T) {
		f := start(t, web())
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		stream, err := f.Chat(ctx)
		require.NoError(t, err)
		require.NoError(t, stream.Send(&testsvc.ChatRequest{Sequence: 1}))
		got, err := drain(stream.Recv)
		assert.Equal(t, upTo(1), got)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.Len(t, f.Arrivals(rig.Chat), 1)
	})
}

func TestStreamContextOutlivesAnAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Watch, unavailable)
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 1})
		require.NoError(t, err)
		ctx := stream.Context()
		_, err = stream.Recv()
		require.NoError(t, err)
		assert.NoError(t, ctx.Err())
		_, hasPeer := peer.FromContext(ctx)
		assert.True(t, hasPeer)

		_, err = stream.Recv()
		assert.ErrorIs(t, err, io.EOF)
		assert.Error(t, ctx.Err())
	})
}

func TestStreamThatHasEndedWellStillAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Watch, unavailable)
		f.service.OnWatch = onWatch(func(s watchServer) error {
			s.SetTrailer(metadata.Pairs("bye", "1"))
			return s.SendHeader(metadata.Pairs("hello", "1"))
		})
		stream, err := f.Watch(t.Context(), new(testsvc.WatchRequest))
		require.NoError(t, err)
		_, err = stream.Recv()
		require.ErrorIs(t, err, io.EOF)

		header, err := stream.Header()
		require.NoError(t, err)
		assert.Equal(t, []string{"1"}, header["hello"])
		assert.Equal(t, []string{"1"}, stream.Trailer()["bye"])
		assert.ErrorIs(t, stream.Context().Err(), context.Canceled)
	})
}

func TestNothingPilesUpUnderOneContext(t *testing.T) {
	underrace.Skip(t)
	synctest.Test(t, func(t *testing.T) {
		var (
			mu       sync.Mutex
			contexts []context.Context
			arrivals atomic.Int64
		)
		see := func(ctx context.Context) { mu.Lock(); defer mu.Unlock(); contexts = append(contexts, ctx) }
		everyOther := func() error { return map[int64]error{1: errDown}[arrivals.Add(1)%2] }
		server := rig.Serve(t, &rig.Service{OnGet: onGet(func(context.Context) error { return everyOther() })},
			grpc.StreamInterceptor(func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
				if err := everyOther(); err != nil {
					return err
				}
				return handler(srv, ss)
			}))
		client := server.Client(t, newClient(t, web()).DialOptions(
			grpc.WithChainUnaryInterceptor(func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				see(ctx)
				return next(ctx, m, req, reply, cc, opts...)
			}),
			grpc.WithChainStreamInterceptor(func(ctx context.Context, d *grpc.StreamDesc, cc *grpc.ClientConn, m string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				see(ctx)
				return next(ctx, d, cc, m, opts...)
			}))...)

		round := func(calls int) int64 {
			for range calls {
				require.NoError(t, get(t.Context(), client, interceptor.MaxAttempts(2)))
				for _, call := range shapes {
					require.NoError(t, call(t.Context(), client))
				}
			}
			require.Len(t, contexts, 2*4*calls)
			for _, ctx := range contexts {
				require.Error(t, ctx.Err())
			}
			contexts = nil
			synctest.Wait()
			return rig.LiveHeap()
		}
		before := round(50)
		assert.Less(t, round(500)-before, int64(100*4*500), "less than 100 bytes a call")
	})
}
