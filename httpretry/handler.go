package httpretry

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

type handler struct {
	engine engine.Server
	next   http.Handler
}

// A HandlerOption configures [NewHandler].
type HandlerOption interface{ applyHandler(*engine.Server) error }

type handlerOption func(*engine.Server) error

func (o handlerOption) applyHandler(s *engine.Server) error { return o(s) }

// WithScope derives the keys of a handler's writes from the Idempotency-Key of its request, as
// interceptor.WithScope does. scope names the caller's tenant, from the context of each write.
func WithScope(scope func(context.Context) (string, error)) HandlerOption {
	return handlerOption(func(s *engine.Server) error {
		if s.Scope = scope; scope == nil {
			return errors.New("WithScope needs a Scope, such as idempotency.OneTenant")
		}
		return nil
	})
}

// WithFleetAllowance is interceptor.WithFleetAllowance for a handler.
func WithFleetAllowance(a policy.Allowance) HandlerOption {
	return handlerOption(func(s *engine.Server) error {
		s.Fleet = a
		return a.Validate()
	})
}

// WithoutStallRefusal lets retries run while the handler is stalled. Use it where callers leave on purpose
// before their answer, as with long polls, and little else succeeds.
func WithoutStallRefusal() HandlerOption {
	return handlerOption(func(s *engine.Server) error {
		s.Stall = nil
		return nil
	})
}

// ObserveWhile is interceptor.ObserveWhile for a handler.
func ObserveWhile(observing func() bool) HandlerOption {
	return handlerOption(func(s *engine.Server) error { return s.SetObserving(observing) })
}

// WithHandlerLogger is interceptor.WithServerLogger for a handler.
func WithHandlerLogger(logger *slog.Logger) HandlerOption {
	return handlerOption(func(s *engine.Server) error {
		s.Logger = logger
		return nil
	})
}

// WithHandlerObserver adds an observer. A handler calls its OnArrival, OnSignal and OnSecondLayer.
func WithHandlerObserver(o policy.Observer) HandlerOption {
	return handlerOption(func(s *engine.Server) error {
		s.Observers = append(s.Observers, o)
		return nil
	})
}

// NewHandler is interceptor.NewServer for net/http. If a request is a retry, the calls that next makes with its
// context get one attempt each. If those calls have been retried and next still fails, the response tells the
// caller not to retry, and a server's hint goes out as Retry-After. While five requests in a row have outlived
// their callers, retries get a 503 without being run.
//
// It does not deduplicate. It lets idempotency.KeyFromContext read the request's Idempotency-Key, and answers a
// malformed one with 400. If grpc-gateway makes its call through package interceptor, the call carries that key.
//
// The ResponseWriter that next gets has the same optional interfaces as the server's, such as [http.Flusher] and
// [io.ReaderFrom], and works with [http.ResponseController].
//
// Put [http.MaxBytesHandler] outside it. Inside, as behind any wrapper of a ResponseWriter, it still limits the
// body, but cannot ask net/http to close the connection.
//
// Logs and metrics name a request by its method, and by its pattern if an [http.ServeMux] has routed it here.
func NewHandler(next http.Handler, opts ...HandlerOption) (http.Handler, error) {
	if next == nil {
		return nil, errors.New("NewHandler needs a handler to wrap")
	}
	h := &handler{next: next}
	h.engine.SetDefaults()
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("a HandlerOption is nil")
		}
		if err := o.applyHandler(&h.engine); err != nil {
			return nil, err
		}
	}
	return h, nil
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key, err := keys.One(r.Header[canonical(wire.Key)])
	observing := h.engine.Observes()
	if err != nil && !observing {
		http.Error(w, status.Convert(err).Message(), http.StatusBadRequest)
		return
	}
	ctx := r.Context()
	if key != "" {
		md, _ := metadata.FromIncomingContext(ctx)
		md = metadata.Join(md)
		md.Set(wire.Key, key)
		ctx = metadata.NewIncomingContext(ctx, md)
	}

	e := exchange{r, w.Header(), nameOf(r)}
	if observing {
		run := engine.Observe(ctx, &h.engine, e, key)
		defer run.End()
		h.serve(run, w, r)
		return
	}
	out := new(outcome)
	out.answer, err = engine.Accept(ctx, &h.engine, e, engine.HTTPCaller{Key: key, Patience: patienceOf(r)})
	if err != nil {
		http.Error(w, status.Convert(err).Message(), http.StatusServiceUnavailable)
		return
	}
	returned := false
	defer func() { out.end(returned) }()
	h.serve(out.answer.Run, out.watch(w), r)
	returned = true
}

func (h *handler) serve(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	inner := r.WithContext(ctx)
	// net/http removes an upload's temporary files, and middleware reads the pattern, through the request that it made.
	defer func() { r.MultipartForm, r.Pattern = inner.MultipartForm, inner.Pattern }()
	h.next.ServeHTTP(w, inner)
}

// patienceOf returns how long the caller will wait for the response's headers, or zero if it has not said.
func patienceOf(r *http.Request) time.Duration {
	values := r.Header[canonical(wire.TimeoutMs)]
	if len(values) == 0 {
		return 0
	}
	ms, _ := strconv.ParseInt(values[0], 10, 32) // A malformed value gives zero, and a huge one the largest.
	return time.Duration(max(ms, 0)) * time.Millisecond
}
