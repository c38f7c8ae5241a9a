// Package dedup_test runs real clients against deduplicating servers: on the memory store and a virtual
// clock where it can, and otherwise on PostgreSQL and Redis.
package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// The tests use these so often that they get short names.
var (
	bubble  = rig.Bubble
	within  = rig.Within
	asRetry = rig.AsRetry
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	if settings := os.Getenv(childVariable); settings != "" {
		fmt.Fprintln(os.Stderr, serveUntilKilled(settings))
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

const (
	ms = time.Millisecond

	keyHeader = "idempotency-key"
	ack       = "idempotency-ack"
	replayed  = "idempotent-replayed"
	local     = "idempotency-local"
	pushback  = "grpc-retry-pushback-ms"
)

type (
	request  = testsvc.ChargeRequest
	response = testsvc.ChargeResponse
	handler  = func(context.Context, *request) (*response, error)
)

var (
	errDown     = status.Error(codes.Unavailable, "the database is down")
	errDeclined = status.Error(codes.FailedPrecondition, "declined")
)

// A setup describes a server. The zero value has a memory store of its own, and one tenant.
type setup struct {
	store   idempotency.Store
	scope   idempotency.Scope
	options []idempotency.Option
	// outside runs before the deduplicator.
	outside []grpc.UnaryServerInterceptor
	server  []grpc.ServerOption
}

func with(options ...idempotency.Option) setup { return setup{options: options} }

// A node is a deduplicating server, with a client that does not retry.
type node struct {
	caller
	retrytest.Injector
	server *rig.Server
	runs   atomic.Int32

	mu       sync.Mutex
	outcomes []idempotency.Outcome
}

func (s setup) serve(t *testing.T, h handler) *node {
	t.Helper()
	if s.store == nil {
		s.store = idempotency.NewMemoryStore()
	}
	if s.scope == nil {
		s.scope = idempotency.OneTenant
	}
	n := new(node)
	observe := idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.outcomes = append(n.outcomes, e.Outcome)
	})
	once, err := idempotency.UnaryServerInterceptor(s.store, s.scope, append([]idempotency.Option{observe}, s.options...)...)
	require.NoError(t, err)
	service := &rig.Service{OnCharge: func(ctx context.Context, req *request) (*response, error) {
		n.runs.Add(1)
		return h(ctx, req)
	}}
	n.server = rig.Serve(t, service, n.ServerOptions(append(s.server, grpc.ChainUnaryInterceptor(s.outside...), grpc.ChainUnaryInterceptor(once))...)...)
	n.caller = caller{n.server.Client(t, grpc.WithDisableRetry())}
	return n
}

// seen returns the outcomes so far, as in "[executed replayed]".
func (n *node) seen() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return fmt.Sprint(n.outcomes)
}

func (n *node) ran(t *testing.T, times int) {
	t.Helper()
	assert.EqualValues(t, times, n.runs.Load(), "runs of the handler")
}

// retrying returns a client with the WebRequest budget.
func retrying(t *testing.T, server *rig.Server, safety policy.Safety) caller {
	t.Helper()
	b := policy.WebRequest()
	b.Safety = safety
	return withBudget(t, server, b)
}

func withBudget(t *testing.T, server *rig.Server, b policy.Budget) caller {
	t.Helper()
	retry, err := interceptor.New(b)
	require.NoError(t, err)
	return caller{server.Client(t, retry.DialOptions()...)}
}

func signals(t *testing.T, opts ...interceptor.ServerOption) []grpc.UnaryServerInterceptor {
	t.Helper()
	return []grpc.UnaryServerInterceptor{wiring.NewServer(t, opts...).UnaryServerInterceptor()}
}

type caller struct{ testsvc.TestServiceClient }

type answer struct {
	*response
	err             error
	header, trailer metadata.MD
}

func (a answer) code() codes.Code { return status.Code(a.err) }

// id returns the charge id of an answer that must be a success.
func (a answer) id(t *testing.T) string {
	t.Helper()
	assert.NoError(t, a.err)
	return a.GetChargeId()
}

// pay sends the same request each time. For "" it sets no key.
func (c caller) pay(ctx context.Context, key string) answer {
	return c.send(ctx, key, &request{Account: "a", AmountCents: 100})
}

func (c caller) send(ctx context.Context, key string, req *request) (a answer) {
	if key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, keyHeader, key)
	}
	a.response, a.err = c.Charge(ctx, req, grpc.Header(&a.header), grpc.Trailer(&a.trailer))
	return a
}

func (c caller) payLater(ctx context.Context, key string) <-chan answer {
	result := make(chan answer, 1)
	go func() { result <- c.pay(ctx, key) }()
	return result
}

// numbered returns a handler whose run n does steps[n-1], or the last, and replies with the id "n".
func numbered(steps ...func(context.Context) error) handler {
	var runs atomic.Int32
	return func(ctx context.Context, _ *request) (*response, error) {
		n := int(runs.Add(1))
		if len(steps) > 0 {
			if err := steps[min(n, len(steps))-1](ctx); err != nil {
				return nil, err
			}
		}
		return &response{ChargeId: fmt.Sprint(n)}, nil
	}
}

var succeed = rig.Fail(nil)

// work takes d, and honours its context.
func work(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// A link is one server's way to a store. It counts what passes, and can be cut.
type link struct {
	idempotency.Store
	cut, cutRenewals, cutSaves atomic.Bool
	trips, grants              atomic.Int32
	// claiming is the number of claims under way, and overlapped whether it was ever above one.
	claiming   atomic.Int32
	overlapped atomic.Bool
	// unsaved is the number of claims granted and not yet finished or released through it.
	unsaved atomic.Int32
}

var errCut = errors.New("dial db.internal: no route")

func (l *link) pass(cut *atomic.Bool, trip func() error) error {
	if l.cut.Load() || cut.Load() {
		return errCut
	}
	l.trips.Add(1)
	return trip()
}

func (l *link) Claim(ctx context.Context, c idempotency.Claim) (entry idempotency.Entry, err error) {
	if l.claiming.Add(1) > 1 {
		l.overlapped.Store(true)
	}
	defer l.claiming.Add(-1)
	err = l.pass(&l.cut, func() error {
		entry, err = l.Store.Claim(ctx, c)
		return err
	})
	if entry.Granted {
		l.grants.Add(1)
		l.unsaved.Add(1)
	}
	return entry, err
}

func (l *link) Renew(ctx context.Context, c idempotency.Claim) error {
	return l.pass(&l.cutRenewals, func() error { return l.Store.Renew(ctx, c) })
}

func (l *link) Finish(ctx context.Context, c idempotency.Claim, result []byte) error {
	return l.save(func() error { return l.Store.Finish(ctx, c, result) })
}

func (l *link) save(trip func() error) error {
	err := l.pass(&l.cutSaves, trip)
	if err == nil || errors.Is(err, idempotency.ErrFinished) {
		l.unsaved.Add(-1)
	}
	return err
}

func (l *link) Release(ctx context.Context, c idempotency.Claim) error {
	return l.save(func() error { return l.Store.Release(ctx, c) })
}

// pair returns two servers of one handler on one memory store, and the first one's link to it.
func pair(t *testing.T, h handler, options ...idempotency.Option) (a, b *node, l *link) {
	t.Helper()
	l = &link{Store: idempotency.NewMemoryStore()}
	return setup{store: l, options: options}.serve(t, h), setup{store: l.Store, options: options}.serve(t, h), l
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	assert.Eventually(t, condition, time.Minute, 5*ms)
}
