// Package replicas_test runs clients against several replicas of one dependency.
package replicas_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var (
	bubble = rig.Bubble
	web    = wiring.Web
	get    = rig.CallGet
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const ms = time.Millisecond

var (
	unavailable = retrytest.Fail(codes.Unavailable)
	errDown     = status.Error(codes.Unavailable, "down")
)

func hedged(b *policy.Budget) { b.HedgeAfter = 20 * ms }

// A replica's faults come before its other interceptors. Its service may be changed until the first call.
type replica struct {
	retrytest.Injector
	service rig.Service
	server  *rig.Server
}

// A fixture is one client, connected to every replica.
type fixture struct {
	testsvc.TestServiceClient
	replicas []*replica
	cluster  rig.Cluster
	conn     *grpc.ClientConn
	resolver *manual.Resolver

	mu      sync.Mutex
	records []policy.Record
	// changes has "-" before a replica that was set aside, and "+" before one that was brought back.
	changes []string
	log     bytes.Buffer
}

type setup struct {
	// replicas is 3 if it is zero, and budget is WebRequest if it is nil.
	replicas int
	budget   policy.Policy
	options  []interceptor.Option
	dial     []grpc.DialOption
	server   func() []grpc.ServerOption
}

func (s setup) start(t *testing.T) *fixture {
	t.Helper()
	f := new(fixture)
	for range cmp.Or(s.replicas, 3) {
		r := new(replica)
		var opts []grpc.ServerOption
		if s.server != nil {
			opts = s.server()
		}
		r.server = rig.Serve(t, &r.service, r.ServerOptions(opts...)...)
		f.replicas, f.cluster = append(f.replicas, r), append(f.cluster, r.server)
	}
	if s.budget == nil {
		s.budget = web()
	}
	client := wiring.NewClient(t, s.budget, append(s.options,
		interceptor.WithObserver(f.observer()), interceptor.WithLogger(slog.New(slog.NewTextHandler(&f.log, nil))))...)
	f.conn, f.resolver = f.cluster.Dial(t, client.DialOptions(s.dial...)...)
	f.TestServiceClient = testsvc.NewTestServiceClient(f.conn)
	f.conn.Connect()
	synctest.Wait()
	return f
}

func (f *fixture) observer() policy.Observer {
	return policy.Observer{
		OnAttempt: func(_ context.Context, r policy.Record) {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.records = append(f.records, r)
		},
		OnReplica: func(_ context.Context, c policy.ReplicaChange) {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.changes = append(f.changes, map[bool]string{true: "-", false: "+"}[c.SetAside]+c.Peer)
		},
	}
}

// takeRecords returns the records since it was last called.
func (f *fixture) takeRecords() (records []policy.Record) {
	f.mu.Lock()
	defer f.mu.Unlock()
	records, f.records = f.records, nil
	return records
}

// logged returns the lines that hold text. No call may be under way.
func (f *fixture) logged(text string) []string {
	return slices.DeleteFunc(strings.Split(f.log.String(), "\n"), func(line string) bool { return !strings.Contains(line, text) })
}

// arrivals returns how many calls of method each replica has had.
func (f *fixture) arrivals(method string) (n []int) {
	for _, r := range f.replicas {
		n = append(n, len(r.Arrivals(method)))
	}
	return n
}

func (f *fixture) all(method string, fault retrytest.Fault) {
	for _, r := range f.replicas {
		r.Always(method, fault)
	}
}

// traffic begins a call every 10 ms for d, waits for them all, and returns how many failed.
func traffic(d time.Duration, call func() error) (failed int) {
	var (
		wg sync.WaitGroup
		mu sync.Mutex
	)
	for range d / (10 * ms) {
		wg.Go(func() {
			if call() != nil {
				mu.Lock()
				defer mu.Unlock()
				failed++
			}
		})
		time.Sleep(10 * ms)
	}
	wg.Wait()
	return failed
}

// reads is traffic of Get calls.
func (f *fixture) reads(t *testing.T, d time.Duration) (failed int) {
	return traffic(d, func() error { return get(t.Context(), f) })
}

func reasonOf(t *testing.T, err error) policy.Reason {
	t.Helper()
	var e *policy.Error
	require.ErrorAs(t, err, &e)
	return e.Reason
}

func peersOf(records []policy.Record) (peers []string) {
	for _, r := range records {
		peers = append(peers, r.Peer)
	}
	return peers
}

// watch reads a server stream of three messages to its end.
func watch(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
	stream, err := c.Watch(ctx, &testsvc.WatchRequest{Until: 3}, opts...)
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
