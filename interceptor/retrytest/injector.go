// Package retrytest injects faults into any gRPC server and records what arrives, so that a test can
// show what its clients' retries do. [Connect] and [NewDurableStore] stand in for the network and the database, so
// that the test can run on the clock of testing/synctest.
package retrytest

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// An Injector stands before a server's handlers. The zero value lets every call pass, and records it.
// It is safe for concurrent use. Methods are named in full, as in "/pkg.Service/Method"; the leading
// slash may be left out.
type Injector struct {
	mu      sync.Mutex
	scripts map[string]*script
	// outage counts each method's arrivals during AssertAttemptsWhileDown, and is otherwise nil.
	outage map[string]int
}

type script struct {
	next     []Fault
	always   Fault
	arrivals []Arrival
}

// An Arrival is a call, or an attempt at one, as the server got it.
type Arrival struct {
	Time time.Time
	// Deadline is zero if it had none.
	Deadline time.Time
	// Key is the idempotency key, or "" unless there was exactly one valid key.
	Key      string
	Metadata metadata.MD
}

// Script gives the method's next arrivals these faults, one each, after any that are scripted already.
func (in *Injector) Script(method string, faults ...Fault) {
	in.mu.Lock()
	defer in.mu.Unlock()
	s := in.script(method)
	s.next = append(s.next, faults...)
}

// Always gives fault to each of the method's arrivals that has none scripted.
func (in *Injector) Always(method string, fault Fault) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.script(method).always = fault
}

func (in *Injector) script(method string) *script {
	if in.scripts == nil {
		in.scripts = make(map[string]*script)
	}
	method = strings.TrimPrefix(method, "/")
	if in.scripts[method] == nil {
		in.scripts[method] = new(script)
	}
	return in.scripts[method]
}

// Arrivals returns the method's arrivals so far, in order.
func (in *Injector) Arrivals(method string) []Arrival {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clone(in.script(method).arrivals)
}

// TB is the part of testing.TB that this package uses.
type TB interface {
	Helper()
	Errorf(format string, args ...any)
}

// AssertAmplification fails the test if more than factor × calls arrived at the method, and reports
// whether it passed. It also fails if nothing arrived, since a misspelt method would pass any bound.
func (in *Injector) AssertAmplification(t TB, method string, calls int, factor float64) bool {
	t.Helper()
	n := len(in.Arrivals(method))
	switch {
	case n == 0:
		t.Errorf("nothing arrived at %s", method)
	case float64(n) > factor*float64(calls):
		t.Errorf("%d calls became %d arrivals at %s: %.3g×, over the bound of %g×", calls, n, method, float64(n)/float64(calls), factor)
	default:
		return true
	}
	return false
}

// ServerOptions returns options for grpc.NewServer that install the Injector, followed by opts.
// Interceptors chained in opts run inside it, as the handler does.
func (in *Injector) ServerOptions(opts ...grpc.ServerOption) []grpc.ServerOption {
	return append([]grpc.ServerOption{grpc.ChainUnaryInterceptor(in.unary), grpc.ChainStreamInterceptor(in.stream)}, opts...)
}

func (in *Injector) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	err = in.arrive(ctx, info.FullMethod).apply(ctx, func() (err error) {
		reply, err = handler(ctx, req)
		return err
	})
	return reply, err
}

func (in *Injector) stream(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	fault := in.arrive(ss.Context(), info.FullMethod)
	if fault.lose {
		ss = mutedStream{ss}
	}
	return fault.apply(ss.Context(), func() error { return handler(srv, ss) })
}

type mutedStream struct{ grpc.ServerStream }

func (mutedStream) SendMsg(any) error { return nil }

func (in *Injector) arrive(ctx context.Context, method string) Fault {
	a := Arrival{Time: time.Now()}
	a.Deadline, _ = ctx.Deadline()
	a.Key, _ = keys.Inbound(ctx)
	a.Metadata, _ = metadata.FromIncomingContext(ctx)

	in.mu.Lock()
	defer in.mu.Unlock()
	s := in.script(method)
	s.arrivals = append(s.arrivals, a)
	if in.outage != nil {
		in.outage[method]++
		return down
	}
	if len(s.next) == 0 {
		return s.always
	}
	fault := s.next[0]
	s.next = s.next[1:]
	return fault
}
