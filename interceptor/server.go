package interceptor

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/policy"
)

// A Server keeps the retries of a chain of services to one layer. If a handler's calls have been retried
// and still fail, it tells the caller not to retry. If a request is itself a retry, its handler's calls get
// one attempt each. It works through the context, so handlers must pass theirs to the calls they make.
// It is safe for concurrent use.
//
// A Server is stalled once five unary requests in a row have outlived their callers. Until a request
// succeeds in time, it then answers retries with Unavailable and a stop signal, without running them. The stall
// also ends with an answer such as NotFound, when no unary request is in hand, or a minute after the last late handler returned.
//
// Health checks and streams never count towards a stall, although a stream's retries are refused for its first minute. Nor does a
// request that is cancelled with over half its time left, as the loser of a hedge is. A deduplicated write that
// runs on without its caller counts only once it has taken four times as long as that caller allowed.
//
// A handler can send pushback of its own by returning [policy.RetryAfter] or [policy.Permanent].
type Server struct {
	engine      engine.Server
	fingerprint keys.Fingerprinter
}

// A ServerOption configures a [Server].
type ServerOption interface{ applyServer(*Server) error }

type serverOption func(*Server) error

func (o serverOption) applyServer(s *Server) error { return o(s) }

// WithReserve sets how long before a request's deadline the retries made for it must end, to leave time
// to tell the caller not to retry. The reserve is share of the time that the request came with, and no
// less than least. The default is 0.1 and 100 ms.
//
// First attempts keep the whole deadline, unless their retries are off. They then leave the reserve too, but get at
// least half of the remaining time. Work that outlives the handler retries as usual.
//
// If a handler is still running when the reserve begins, and has made a write that a rerun would repeat, the Server
// sends the stop signal then, in the headers. It waits until at least half of the request's time has passed. Headers
// that the handler sets later still reach a [Client], when the call ends; other clients find them among the trailers.
//
// The Server also sends the stop early while a call is in flight whose server may be making such a write: one whose
// recent answers said so, or a Keyed one that has had no success yet. If a call shows such a stop only in the
// reserve, the Server's handlers make no call of that method for anyone's retry in the next minute.
func WithReserve(share float64, least time.Duration) ServerOption {
	return serverOption(func(s *Server) error { return s.engine.SetReserve(share, least) })
}

// WithFleetAllowance tunes, or turns off, the allowance that the Server keeps for each method on behalf
// of all its clients. Retries that fail pay from it. While it stays empty, clients are told that retries here
// are failing, and a [Client] then stops unless it has just had a success, perhaps from another replica.
//
// Once retries have used half of it, first attempts that fail pay too, until a request succeeds.
// Successes earn tokens. An error with a hint keeps its hint and pays nothing.
func WithFleetAllowance(a policy.Allowance) ServerOption {
	return serverOption(func(s *Server) error {
		s.engine.Fleet = a
		return a.Validate()
	})
}

// WithFleetStop makes an empty fleet allowance forbid retries outright, in the form that stock gRPC clients
// obey too. Use it only for a server with no replicas: it would also keep clients from trying a healthy one.
func WithFleetStop() ServerOption {
	return serverOption(func(s *Server) error {
		s.engine.FleetStops = true
		return nil
	})
}

// WithoutStallRefusal lets retries run while the Server is stalled. Use it where callers leave on purpose
// before their answer, as with long polls, and little else succeeds.
func WithoutStallRefusal() ServerOption {
	return serverOption(func(s *Server) error {
		s.engine.Stall = nil
		return nil
	})
}

// WithScope derives the keys of a handler's writes from the key of the request that it serves, so that
// a rerun sends the same ones. It is for a gateway with no store; the deduplicator does so by itself.
// scope gets the context of each write, so it sees what any interceptor has added, and its error fails that write.
func WithScope(scope idempotency.Scope) ServerOption {
	return serverOption(func(s *Server) error {
		if scope == nil {
			return errors.New("WithScope needs a Scope, such as idempotency.OneTenant")
		}
		s.engine.Scope = scope
		return nil
	})
}

// WithFingerprint is [idempotency.WithFingerprint] for a Server that has a Scope. The keys of a handler's
// writes depend on its request, so leave out any field that differs when the request is sent again.
// fingerprint runs before the interceptors inside the Server, so its context lacks what they add.
func WithFingerprint(fingerprint func(ctx context.Context, req proto.Message) ([]byte, error)) ServerOption {
	return serverOption(func(s *Server) error {
		if fingerprint == nil {
			return errors.New("WithFingerprint needs a function")
		}
		s.fingerprint = fingerprint
		return nil
	})
}

// ObserveWhile is [policy.Budget.Observe] for a Server. While observing returns true, the Server sends no signal and
// refuses nothing, but still tells its observers what arrives. It is asked for each request, so it must be quick and
// safe for concurrent use, as the Load of an atomic.Bool is.
func ObserveWhile(observing func() bool) ServerOption {
	return serverOption(func(s *Server) error { return s.engine.SetObserving(observing) })
}

// WithServerLogger sends the Server's log to logger. The default, and nil, is whatever slog.Default returns
// at the time. It warns of refused retries, of an empty fleet allowance and of a proxy's retries, within the limit
// that [policy.WithoutLogLimit] describes. Other signals are logged at Debug.
func WithServerLogger(logger *slog.Logger) ServerOption {
	return serverOption(func(s *Server) error {
		s.engine.Logger = logger
		return nil
	})
}

// WithServerObserver adds an observer. A Server calls its OnArrival, OnSignal and OnSecondLayer.
func WithServerObserver(o policy.Observer) ServerOption {
	return serverOption(func(s *Server) error {
		s.engine.Observers = append(s.engine.Observers, o)
		return nil
	})
}

// NewServer returns a Server. Install it before any interceptor that makes calls or deduplicates.
func NewServer(opts ...ServerOption) (*Server, error) {
	s := new(Server)
	s.engine.SetDefaults()
	s.engine.PrepareEarlyStop = prepareEarlyStop
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("a ServerOption is nil")
		}
		if err := o.applyServer(s); err != nil {
			return nil, err
		}
	}
	if s.fingerprint != nil && s.engine.Scope == nil {
		return nil, errors.New("WithFingerprint does nothing without WithScope")
	}
	return s, nil
}

// ServerOptions returns options for grpc.NewServer that install the Server, followed by opts.
// Interceptors chained in opts run inside it. One from grpc.UnaryInterceptor or grpc.StreamInterceptor runs outside.
func (s *Server) ServerOptions(opts ...grpc.ServerOption) []grpc.ServerOption {
	return append([]grpc.ServerOption{grpc.ChainUnaryInterceptor(s.unary), grpc.ChainStreamInterceptor(s.stream)}, opts...)
}

// UnaryServerInterceptor is for a chain built by hand.
func (s *Server) UnaryServerInterceptor() grpc.UnaryServerInterceptor { return s.unary }

// StreamServerInterceptor is for a chain built by hand.
func (s *Server) StreamServerInterceptor() grpc.StreamServerInterceptor { return s.stream }

func (s *Server) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	err = engine.Serve(ctx, &s.engine, exchange{ctx, info.FullMethod, req, s.fingerprint}, func(run *layer.Run) (err error) {
		reply, err = handler(run, req)
		return err
	})
	return reply, err
}

func (s *Server) stream(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx := ss.Context()
	return engine.Serve(ctx, &s.engine, exchange{ctx: ctx, method: info.FullMethod}, func(run *layer.Run) error {
		return handler(srv, &serverStream{ss, run, info.IsServerStream})
	})
}

type serverStream struct {
	grpc.ServerStream
	run *layer.Run
	// delivers is false for a client stream, whose one reply reaches the caller only with an OK.
	delivers bool
}

func (s *serverStream) Context() context.Context { return s.run }

func (s *serverStream) SetHeader(md metadata.MD) error {
	if s.run.Request().HeadersAreGuarded() {
		return grpc.SetHeader(s.run, md)
	}
	return s.ServerStream.SetHeader(md)
}

func (s *serverStream) SendHeader(md metadata.MD) error {
	if s.run.Request().CloseEarlyStop(); s.run.Request().HeadersAreGuarded() {
		return grpc.SendHeader(s.run, md)
	}
	return s.ServerStream.SendHeader(md)
}

func (s *serverStream) SendMsg(m any) error {
	if !s.run.HasResponded() {
		s.run.Request().CloseEarlyStop()
	}
	err := s.ServerStream.SendMsg(m)
	if err == nil && s.delivers {
		s.run.Responded()
	}
	return err
}
