package integration_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// smallWindows fixes flow control at its least, 64 KiB.
var smallWindows = setup{
	dial:   []grpc.DialOption{grpc.WithStaticStreamWindowSize(64 << 10), grpc.WithStaticConnWindowSize(64 << 10)},
	server: []grpc.ServerOption{grpc.StaticStreamWindowSize(64 << 10), grpc.StaticConnWindowSize(64 << 10)},
}

type slowReader struct{ uploadServer }

func (s slowReader) Recv() (*testsvc.UploadRequest, error) {
	time.Sleep(50 * ms)
	return s.uploadServer.Recv()
}

type stamper struct{ grpc.ClientStream }

func (s stamper) SendMsg(m any) error {
	req := m.(*testsvc.UploadRequest)
	req.Payload = append(req.Payload, '!')
	return s.ClientStream.SendMsg(req)
}

// innerStream installs an interceptor that wraps each attempt, and drops its call options.
func innerStream(wrap func(grpc.ClientStream) grpc.ClientStream) setup {
	return setup{dial: []grpc.DialOption{grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
			cs, err := next(ctx, desc, cc, method)
			return wrap(cs), err
		})}}
}

func TestTrailersAreReadThoughCallOptionsAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := innerStream(func(cs grpc.ClientStream) grpc.ClientStream { return cs }).start(t, web())
		f.service.OnWatch = onWatch(func(s watchServer) error {
			s.SetTrailer(metadata.Pairs("grpc-retry-pushback-ms", "-1"))
			return errors.Join(s.SetHeader(metadata.Pairs("hello", "1")), errDown)
		})
		stream, err := f.Watch(t.Context(), new(testsvc.WatchRequest))
		require.NoError(t, err)
		_, err = stream.Recv()
		gaveUp(t, err, policy.Stop, policy.ReasonServerStop)
		assert.Equal(t, []string{"-1"}, stream.Trailer()["grpc-retry-pushback-ms"])
	})
}

// A legacyResponse is generated as before protobuf's second API. grpc-go's codec still takes it.
type legacyResponse struct {
	Messages int64 `protobuf:"varint,1,opt,name=messages,proto3"`
}

func (*legacyResponse) Reset()         {}
func (*legacyResponse) String() string { return "" }
func (*legacyResponse) ProtoMessage()  {}

func TestReplay(t *testing.T) {
	bubble(t, "it sends copies, in order", func(t *testing.T) {
		f := start(t, web())
		f.service.OnChat = inTurn(readThenFail[chatServer](2), readThenFail[chatServer](-1), healthy.Chat)
		got, err := chat(t.Context(), f, 50)
		require.NoError(t, err)
		assert.Equal(t, upTo(50), got)
	})
	bubble(t, "more than the window, from one goroutine", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.service.OnChat = inTurn(readThenFail[chatServer](-1), healthy.Chat)
		stream, err := f.Chat(t.Context())
		require.NoError(t, err)
		require.NoError(t, sendChat(stream, 60, 16<<10))
		got, err := drain(stream.Recv)
		require.NoError(t, err)
		assert.Equal(t, upTo(60), got)
	})
	bubble(t, "more than the window, from one goroutine that sends on through the retry", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.service.OnChat = inTurn(readThenFail[chatServer](30), healthy.Chat)
		stream, err := f.Chat(t.Context())
		require.NoError(t, err)
		require.NoError(t, sendChat(stream, 60, 16<<10))
		got, err := drain(stream.Recv)
		require.NoError(t, err)
		assert.Equal(t, upTo(60), got)
	})
	bubble(t, "more than the window and then the cap, from two goroutines", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.service.OnChat = inTurn(readThenFail[chatServer](30), healthy.Chat)
		stream, err := f.Chat(t.Context())
		require.NoError(t, err)
		go func() { assert.NoError(t, sendChat(stream, 300, 16<<10)) }()
		got, err := drain(stream.Recv)
		require.NoError(t, err)
		assert.Equal(t, upTo(300), got)
		assert.Len(t, f.Arrivals(rig.Chat), 2)
	})
	bubble(t, "reaching the cap during a back-off fails nothing", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.Script(rig.Upload, unavailable)
		reply, err := upload(t.Context(), f, 300, 16<<10)
		require.NoError(t, err)
		assert.Equal(t, int64(300), reply.GetMessages())
		assert.Len(t, f.Arrivals(rig.Upload), 2)
	})
	bubble(t, "a server that takes it slowly has not hung, and one that does not take it has", func(t *testing.T) {
		f := smallWindows.start(t, web())
		f.service.OnUpload = inTurn(
			readThenFail[uploadServer](-1), // so the caller has finished sending, and the clock runs
			func(s uploadServer) error { return hang(s.Context()) },
			func(s uploadServer) error { return healthy.Upload(slowReader{s}) })
		reply, err := upload(t.Context(), f, 90, 10_000)
		require.NoError(t, err)
		assert.Equal(t, int64(90), reply.GetMessages())
		assert.Equal(t, []string{"retry/retryable", "retry/timeout", "stop/ok"}, f.reasons())
	})
	bubble(t, "an inner interceptor that changes a message does so once on each attempt", func(t *testing.T) {
		f := innerStream(func(cs grpc.ClientStream) grpc.ClientStream { return stamper{cs} }).start(t, web())
		f.service.OnUpload = inTurn(readThenFail[uploadServer](-1), readThenFail[uploadServer](-1), healthy.Upload)
		reply, err := upload(t.Context(), f, 1, 0)
		require.NoError(t, err)
		assert.Equal(t, int64(1), reply.GetBytes())
	})
	bubble(t, "100 MB and then a failure: flat memory, no replay, the reason recorded", func(t *testing.T) {
		f := start(t, web())
		var grown int64
		before := rig.LiveHeap()
		f.service.OnUpload = func(s uploadServer) error {
			err := readThenFail[uploadServer](-1)(s)
			grown = rig.LiveHeap() - before
			return err
		}
		_, err := upload(t.Context(), f, underrace.Shrink(1600, 160), 64<<10)
		gaveUp(t, err, policy.Stop, policy.ReasonBufferFull)
		assert.Equal(t, []string{"stop/buffer_full"}, f.reasons())
		assert.Less(t, grown, int64(4<<20))
	})
	bubble(t, "empty messages count toward the cap", func(t *testing.T) {
		f := start(t, web(func(b *policy.Budget) { b.ReplayBytes = 1000 }))
		f.service.OnUpload = readThenFail[uploadServer](-1)
		stream, err := f.Upload(t.Context())
		require.NoError(t, err)
		for range 100 {
			require.NoError(t, stream.Send(new(testsvc.UploadRequest)))
		}
		_, err = stream.CloseAndRecv()
		gaveUp(t, err, policy.Stop, policy.ReasonBufferFull)
	})
	bubble(t, "streams share the Client's cap, and an abandoned one gives its part back", func(t *testing.T) {
		f := start(t, web(func(b *policy.Budget) { b.ClientReplayBytes = 100 << 10 }))
		f.service.OnChat = readThenFail[chatServer](-1)
		f.service.OnUpload = inTurn(readThenFail[uploadServer](-1), readThenFail[uploadServer](-1), healthy.Upload)
		ctx, cancel := context.WithCancel(t.Context())
		hog, err := f.Chat(ctx)
		require.NoError(t, err)
		require.NoError(t, hog.Send(&testsvc.ChatRequest{Payload: make([]byte, 60<<10)}))

		_, err = upload(t.Context(), f, 1, 60<<10)
		gaveUp(t, err, policy.Stop, policy.ReasonBufferFull)
		cancel()
		synctest.Wait()
		_, err = upload(t.Context(), f, 1, 60<<10)
		assert.NoError(t, err)
	})
}

func TestClosingTheConnectionEndsAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, web())
		stream, err := f.Upload(context.Background())
		require.NoError(t, err)
		require.NoError(t, stream.Send(new(testsvc.UploadRequest)))
		require.NoError(t, f.conn.Close())
		time.Sleep(time.Minute)
		assert.Error(t, stream.Context().Err())
		assert.Len(t, f.calls, 1)
	})
}

func TestStreamEncodings(t *testing.T) {
	bubble(t, "compression", func(t *testing.T) {
		f := start(t, web())
		for method, call := range shapes {
			f.Script(method, unavailable.After(ms))
			assert.NoError(t, call(t.Context(), f, grpc.UseCompressor(gzip.Name)))
		}
	})
	bubble(t, "a PreparedMsg is sent, and commits the stream", func(t *testing.T) {
		f := start(t, web())
		f.service.OnUpload = inTurn(healthy.Upload, readThenFail[uploadServer](1))
		send := func() (*testsvc.UploadResponse, error) {
			stream, err := f.Upload(t.Context(), grpc.UseCompressor(gzip.Name))
			require.NoError(t, err)
			var prepared grpc.PreparedMsg
			require.NoError(t, prepared.Encode(stream, &testsvc.UploadRequest{Payload: []byte("abc")}))
			require.NoError(t, stream.SendMsg(&prepared))
			return stream.CloseAndRecv()
		}
		reply, err := send()
		require.NoError(t, err)
		assert.Equal(t, int64(3), reply.GetBytes())
		_, err = send()
		gaveUp(t, err, policy.Stop, policy.ReasonUncopyable)
	})
	bubble(t, "a legacy type gets the reply that the sender came upon", func(t *testing.T) {
		f := start(t, web())
		f.service.OnUpload = func(s uploadServer) error { return s.SendAndClose(&testsvc.UploadResponse{Messages: 42}) }
		stream, err := f.Upload(t.Context())
		require.NoError(t, err)
		synctest.Wait()
		require.ErrorIs(t, stream.Send(new(testsvc.UploadRequest)), io.EOF)
		var reply legacyResponse
		require.NoError(t, stream.RecvMsg(&reply))
		assert.Equal(t, int64(42), reply.Messages)
	})
	bubble(t, "another codec works, and is retried until it has sent", func(t *testing.T) {
		conn := startJSON(t, setup{dial: newClient(t, web()).DialOptions()}, inTurn(
			func(grpc.ServerStream) error { return errDown },
			func(s grpc.ServerStream) error {
				var words []string
				return errors.Join(s.SendMsg([]string{"hello"}), s.RecvMsg(&words), s.SendMsg(words))
			}))
		began := time.Now()
		stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/words.Echo/Chat")
		require.NoError(t, err)

		var words []string
		require.NoError(t, stream.RecvMsg(&words))
		assert.Equal(t, []string{"hello"}, words)
		assert.Positive(t, time.Since(began))
		require.NoError(t, stream.SendMsg([]string{"a", "b"}))
		require.NoError(t, stream.RecvMsg(&words))
		assert.Equal(t, []string{"a", "b"}, words)
		assert.ErrorIs(t, stream.RecvMsg(&words), io.EOF)
	})
}
