package integration_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// firstConn dials the fixture's server, and lets first take the place of the first connection.
func firstConn(f **fixture, first func(toServer net.Conn) net.Conn) setup {
	var dials atomic.Int32
	return setup{dial: []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		conn, err := (*f).server.DialConn(ctx)
		if err == nil && dials.Add(1) == 1 {
			conn = first(conn)
		}
		return conn, err
	})}}
}

// A jammedConn holds up its writes while jammed is set, and then breaks.
type jammedConn struct {
	net.Conn
	jammed *atomic.Bool
}

func (c jammedConn) Write(b []byte) (int, error) {
	if !c.jammed.Load() {
		return c.Conn.Write(b)
	}
	time.Sleep(100 * ms)
	// The writer must learn of the break before the reader does.
	go func() {
		for range 1000 {
			runtime.Gosched()
		}
		_ = c.Close()
	}()
	return 0, io.ErrClosedPipe
}

func TestAConnectionThatBreaksWhileHeadersAreQueued(t *testing.T) {
	// queue runs call while the connection's writer is stuck in the middle of an earlier request.
	queue := func(t *testing.T, b policy.Budget, call func(context.Context, *fixture)) {
		var (
			f      *fixture
			jammed atomic.Bool
		)
		f = firstConn(&f, func(conn net.Conn) net.Conn { return jammedConn{conn, &jammed} }).start(t, b)
		require.NoError(t, get(t.Context(), f))
		synctest.Wait()
		jammed.Store(true)
		go func() {
			_, _ = f.Get(t.Context(), &testsvc.GetRequest{Payload: make([]byte, 60<<10)}, interceptor.NoRetry())
		}()
		synctest.Wait()
		call(within(t, time.Minute), f)
	}
	for round := range 10 {
		bubble(t, "a chat is retried whole "+strconv.Itoa(round), func(t *testing.T) {
			queue(t, web(), func(ctx context.Context, f *fixture) {
				stream, err := f.Chat(ctx)
				require.NoError(t, err)
				go func() { assert.NoError(t, sendChat(stream, 3, 70<<10)) }()
				assert.NoError(t, whole(drain(stream.Recv)))
			})
		})
		bubble(t, "an upload past the cap is whole or fails "+strconv.Itoa(round), func(t *testing.T) {
			queue(t, web(func(b *policy.Budget) { b.ReplayBytes = 100 << 10 }), func(ctx context.Context, f *fixture) {
				if reply, err := upload(ctx, f, 3, 70<<10); err == nil {
					assert.EqualValues(t, 3, reply.GetMessages())
				} else {
					assert.Equal(t, codes.Unavailable, status.Code(err))
				}
			})
		})
	}
}

func TestAStreamThatTheServerTurnsAwayUnread(t *testing.T) {
	settings := []byte{0, 0, 0, 4, 0, 0, 0, 0, 0}
	goAway := []byte{0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
	reset := func(code byte) []byte { return []byte{0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, code} }
	for name, c := range map[string]struct {
		frames  [][]byte
		retried bool
	}{
		"by GOAWAY is retried, though Unsafe":                 {[][]byte{goAway}, true},
		"by REFUSED_STREAM is retried, though Unsafe":         {[][]byte{reset(7), goAway}, true},
		"by a reset other than REFUSED_STREAM is not retried": {[][]byte{reset(11), goAway}, false},
	} {
		bubble(t, name, func(t *testing.T) {
			var f *fixture
			f = firstConn(&f, func(toServer net.Conn) net.Conn {
				assert.NoError(t, toServer.Close())
				client, server := net.Pipe()
				go func() { _, _ = io.Copy(io.Discard, server) }()
				go func() {
					_, _ = server.Write(settings)
					for _, frame := range c.frames {
						time.Sleep(ms)
						_, _ = server.Write(frame)
					}
				}()
				return client
			}).start(t, web(safety(policy.Unsafe)))
			assert.Equal(t, c.retried, shapes[rig.Upload](t.Context(), f) == nil)
			time.Sleep(time.Second)
		})
	}
	bubble(t, "is not mimicked by a handler that says the connection is draining", func(t *testing.T) {
		f := start(t, web(safety(policy.Unsafe)))
		f.service.OnUpload = func(uploadServer) error { return status.Error(codes.Unavailable, "the connection is draining") }
		gaveUp(t, shapes[rig.Upload](t.Context(), f), policy.Stop, policy.ReasonUnsafe)
	})
}

func TestAStreamsReplyIsTheLastAttemptsAlone(t *testing.T) {
	type nested struct {
		Note *note
		Tags map[string]string
	}
	for name, c := range map[string]struct{ stale, fresh, into, want any }{
		"a struct": {note{A: "stale"}, note{B: "fresh"}, &note{Kept: "mine"}, &note{B: "fresh", Kept: "mine"}},
		"a map":    {note{A: "stale"}, note{B: "fresh"}, &map[string]string{"Kept": "mine"}, &map[string]string{"B": "fresh", "Kept": "mine"}},
		"what a struct points to": {
			nested{&note{A: "stale"}, map[string]string{"a": "stale"}}, nested{&note{B: "fresh"}, map[string]string{"b": "fresh"}},
			&nested{new(note), map[string]string{}}, &nested{&note{B: "fresh"}, map[string]string{"b": "fresh"}},
		},
	} {
		bubble(t, name, func(t *testing.T) {
			conn := startJSON(t, setup{dial: newClient(t, web()).DialOptions()}, inTurn(
				func(ss grpc.ServerStream) error { return errors.Join(ss.SendMsg(c.stale), errDown) },
				func(ss grpc.ServerStream) error { return ss.SendMsg(c.fresh) },
			))
			stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, "/notes/Upload")
			require.NoError(t, err)
			require.NoError(t, stream.CloseSend())
			require.NoError(t, stream.RecvMsg(c.into))
			assert.Equal(t, c.want, c.into)
		})
	}
}

// A faultyStream panics in one of its methods, once armed.
type faultyStream struct {
	grpc.ClientStream
	method string
	armed  *atomic.Bool
}

func (s faultyStream) trip(method string) {
	if method == s.method && s.armed.Load() {
		panic("bug")
	}
}

func (s faultyStream) SendMsg(m any) error { s.trip("SendMsg"); return s.ClientStream.SendMsg(m) }
func (s faultyStream) RecvMsg(m any) error { s.trip("RecvMsg"); return s.ClientStream.RecvMsg(m) }
func (s faultyStream) CloseSend() error    { s.trip("CloseSend"); return s.ClientStream.CloseSend() }
func (s faultyStream) Header() (metadata.MD, error) {
	s.trip("Header")
	return s.ClientStream.Header()
}

func TestAPanicEndsItsStream(t *testing.T) {
	faulty := func(method string, armed *atomic.Bool) setup {
		return innerStream(func(cs grpc.ClientStream) grpc.ClientStream { return faultyStream{cs, method, armed} })
	}
	for method, use := range map[string]func(testsvc.TestService_ChatClient){
		"SendMsg":   func(s testsvc.TestService_ChatClient) { _ = s.Send(new(testsvc.ChatRequest)) },
		"RecvMsg":   func(s testsvc.TestService_ChatClient) { _, _ = s.Recv() },
		"CloseSend": func(s testsvc.TestService_ChatClient) { _ = s.CloseSend() },
		"Header":    func(s testsvc.TestService_ChatClient) { _, _ = s.Header() },
	} {
		bubble(t, "in an inner interceptor's "+method, func(t *testing.T) {
			var armed atomic.Bool
			f := faulty(method, &armed).start(t, web())
			f.service.OnChat = func(s chatServer) error { return hang(s.Context()) }
			stream, err := f.Chat(within(t, time.Hour))
			require.NoError(t, err)
			require.NoError(t, stream.Send(new(testsvc.ChatRequest)))
			armed.Store(true)
			assert.PanicsWithValue(t, "bug", func() { use(stream) })
			synctest.Wait()
			require.Error(t, stream.Context().Err(), "the stream is freed")
			_, err = stream.Recv()
			assert.Equal(t, codes.Internal, status.Code(err))
		})
	}
	bubble(t, "in a replay, and the process lives", func(t *testing.T) {
		var armed atomic.Bool
		f := faulty("SendMsg", &armed).start(t, web())
		f.service.OnUpload = func(s uploadServer) error {
			err := readThenFail[uploadServer](-1)(s)
			armed.Store(true)
			return err
		}
		assert.Equal(t, codes.Internal, status.Code(shapes[rig.Upload](t.Context(), f)))
	})
	bubble(t, "in an observer when the stream is cancelled, and is logged", func(t *testing.T) {
		var log jsonLog
		f := setup{options: []interceptor.Option{
			interceptor.WithObserver(policy.Observer{OnCall: func(context.Context, policy.Record) { panic("bug") }}),
			interceptor.WithLogger(slog.New(slog.NewJSONHandler(&log, nil))),
		}}.start(t, web())
		ctx, cancel := context.WithCancel(t.Context())
		stream, err := f.Chat(ctx)
		require.NoError(t, err)
		cancel()
		synctest.Wait()
		_, err = stream.Recv()
		assert.Equal(t, codes.Canceled, status.Code(err))
		assert.Equal(t, []any{"bug"}, column(log.lines(t, "a hook or an interceptor panicked"), "panic"))
	})
}

func TestTheReplayCapBoundsTheHeap(t *testing.T) {
	underrace.Skip(t)
	synctest.Test(t, func(t *testing.T) {
		const limit = 4 << 20
		server := rig.ServeAny(t, func(*grpc.Server) {}, grpc.UnknownServiceHandler(func(_ any, ss grpc.ServerStream) error {
			for ss.RecvMsg(new(testsvc.UploadResponse)) == nil { //nolint:revive // It only discards.
			}
			return nil
		}))
		conn := server.Dial(t, newClient(t, web(func(b *policy.Budget) { b.ClientReplayBytes = limit })).DialOptions()...)
		row, err := structpb.NewList(slices.Repeat([]any{1.5, true, "a", nil}, 250))
		require.NoError(t, err)
		before := rig.LiveHeap()
		for range 8 {
			stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, "/rows/Upload")
			require.NoError(t, err)
			for range 80 {
				require.NoError(t, stream.SendMsg(row))
			}
		}
		synctest.Wait()
		grown := rig.LiveHeap() - before
		assert.Greater(t, grown, int64(limit*3/4), "the copies are kept")
		assert.Less(t, grown, int64(2*limit))
	})
}

func longLived(b *policy.Budget) { b.LongLived = true }

func TestALongLivedStreamThatHasHadHeaders(t *testing.T) {
	greetThenFail := onWatch(func(s watchServer) error {
		err := s.SendHeader(metadata.MD{})
		time.Sleep(time.Minute)
		return errors.Join(err, errDown)
	})
	bubble(t, "is not reopened behind the caller's back", func(t *testing.T) {
		f := start(t, web(longLived))
		f.service.OnWatch = greetThenFail
		_, err := watch(t.Context(), f, 1)
		assert.Equal(t, 1, gaveUp(t, err, policy.Stop, policy.ReasonCommitted).Attempts)
	})
	bubble(t, "is reopened if it has Resume", func(t *testing.T) {
		f := start(t, web(longLived))
		f.service.OnWatch = func(req *testsvc.WatchRequest, s watchServer) error {
			if len(f.Arrivals(rig.Watch)) == 1 {
				return greetThenFail(req, s)
			}
			return healthy.Watch(req, s)
		}
		assert.NoError(t, shapes[rig.Watch](t.Context(), f, resume))
	})
}

func TestAStreamThatHasRespondedIsNoLongerARetry(t *testing.T) {
	for name, outgoing := range map[string]func(context.Context) context.Context{
		"a relay's own stream can resume": func(ctx context.Context) context.Context { return ctx },
		"a relay's own stream can resume if the relay copies its metadata": func(ctx context.Context) context.Context {
			md, _ := metadata.FromIncomingContext(ctx)
			return metadata.NewOutgoingContext(ctx, md)
		},
	} {
		bubble(t, name, func(t *testing.T) {
			source := start(t, web())
			source.service.OnWatch = feed(2, 0)
			relay := rig.Serve(t, &rig.Service{OnWatch: func(req *testsvc.WatchRequest, s watchServer) error {
				stream, err := source.Watch(outgoing(s.Context()), req, resume)
				for err == nil {
					var m *testsvc.WatchResponse
					if m, err = stream.Recv(); err == nil {
						err = s.Send(m)
					}
				}
				return map[bool]error{false: err}[errors.Is(err, io.EOF)]
			}}, signals(t)...)
			got, err := watch(metadata.AppendToOutgoingContext(t.Context(), "retry-upstream", "1"), relay.Client(t), 6)
			assert.NoError(t, err)
			assert.Equal(t, upTo(6), got)
		})
	}
	bubble(t, "a call on its Context has its own attempts and key", func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Chat, unavailable)
		stream, err := f.Chat(metadata.AppendToOutgoingContext(t.Context(), "tenant", "a"))
		require.NoError(t, err)
		require.NoError(t, stream.Send(new(testsvc.ChatRequest)))
		_, err = stream.Recv()
		require.NoError(t, err)

		f.Script(rig.Charge, unavailable)
		require.NoError(t, charge(stream.Context(), f))
		first := f.Arrivals(rig.Charge)[0]
		assert.NotEqual(t, f.Arrivals(rig.Chat)[0].Key, first.Key)
		assert.Equal(t, []string{"a"}, first.Metadata["tenant"])
		assert.Empty(t, slices.Concat(first.Metadata["retry-upstream"], first.Metadata["grpc-previous-rpc-attempts"]))
	})
}
