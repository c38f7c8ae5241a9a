package outside

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

// A system is some services that call each other on the virtual clock, each with metrics of its own.
type system struct {
	// http says which services are reached over HTTP. Nil is none.
	http    func(service string) bool
	observe bool
	// budget returns the policy for the calls to a service. Nil is WebRequest.
	budget func(service string) policy.Budget
	// job returns a service's job label. Nil is its name.
	job func(service string) string
	// ownMethods gives each gRPC service a method of its own name. Otherwise they all serve the same one.
	ownMethods bool
	// replicas is how many processes each service has. Zero is one.
	replicas int
	// patience is how long a user waits. Zero is 10 s.
	patience time.Duration

	// services holds each service's handler. users are the services that get a request at each tick, from outside.
	services map[string]handler
	users    []string
	// dead is a service that refuses connections during the outage, and silent one that exports no metrics.
	dead, silent string
	// recovers, if not zero, is when the outage ends.
	recovers time.Duration
}

// The outage begins once every rate has a healthy past.
const outageBegins = 3 * time.Minute

type handler func(ctx context.Context, r request) error

// A request is what a handler knows, and how it calls other services.
type request struct {
	// number counts the requests that the service has had.
	number int
	at     time.Duration
	outage bool
	call   func(ctx context.Context, service string) error
}

// A replica is one process of a service.
type replica struct {
	*process
	overGRPC *rig.Server
	overHTTP *http.Transport
	// clients has the way to call each other service.
	clients map[string]func(context.Context) error
}

// play records the system for so long, with one tick a second.
func (y system) play(t *testing.T, length time.Duration) *scraper {
	t.Helper()
	return recordFor(t, length, time.Second, y.start)
}

func (y system) inOutage(at time.Duration) bool {
	return at >= outageBegins && (y.recovers == 0 || at < y.recovers)
}

func (y system) start(t *testing.T, s *scraper) func(context.Context, int) {
	began, all := time.Now(), make(map[string][]*replica)
	for name, handle := range y.services {
		var requests atomic.Int64
		for range max(y.replicas, 1) {
			r := &replica{process: s.process(t, y.jobOf(name)), clients: make(map[string]func(context.Context) error)}
			r.unscraped.Store(name == y.silent)
			y.serve(t, name, r, func(ctx context.Context) error {
				at := time.Since(began)
				return handle(ctx, request{int(requests.Add(1)), at, y.inOutage(at), func(ctx context.Context, service string) error { return r.clients[service](ctx) }})
			})
			all[name] = append(all[name], r)
		}
	}
	outside := &replica{process: s.process(t, "outside"), clients: make(map[string]func(context.Context) error)}
	outside.unscraped.Store(true)
	for name, replicas := range all {
		outside.clients[name] = y.connect(t, outside, name, replicas)
		for _, callers := range all {
			for _, caller := range callers {
				caller.clients[name] = y.connect(t, caller, name, replicas)
			}
		}
	}
	return func(ctx context.Context, tick int) {
		at := time.Duration(tick) * time.Second
		if down := y.inOutage(at); down != y.inOutage(at-time.Second) {
			for _, r := range all[y.dead] {
				r.setDown(down)
			}
		}
		patience := 10 * time.Second
		if y.patience > 0 {
			patience = y.patience
		}
		for _, name := range y.users {
			ctx, cancel := context.WithTimeout(ctx, patience)
			_ = outside.clients[name](ctx) // The metrics have the result.
			cancel()
		}
	}
}

func (r *replica) setDown(down bool) {
	r.unscraped.Store(down)
	switch {
	case r.overGRPC == nil:
	case down:
		r.overGRPC.Stop()
	default:
		r.overGRPC.Start()
	}
}

func (y system) jobOf(service string) string {
	if y.job == nil {
		return service
	}
	return y.job(service)
}

func (y system) protoService(service string) string {
	if y.ownMethods {
		return "shop.v1." + strings.ToUpper(service)
	}
	return "shop.v1.Service"
}

func (y system) serve(t *testing.T, name string, r *replica, handle func(context.Context) error) {
	observing := func() bool { return y.observe }
	if y.http != nil && y.http(name) {
		h, err := httpretry.NewHandler(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if handle(req.Context()) != nil {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}), httpretry.WithHandlerObserver(r.observer), httpretry.ObserveWhile(observing))
		require.NoError(t, err)
		r.overHTTP = rig.ServeHTTP(t, h)
		return
	}
	r.overGRPC = rig.ServeAny(t, func(s *grpc.Server) {
		register(s, y.protoService(name), map[string]method{"Get": func(ctx context.Context, _ string) error { return handle(ctx) }})
	}, wiring.Signals(t, interceptor.WithServerObserver(r.observer), interceptor.ObserveWhile(observing))...)
}

// connect returns a function with which from calls the replicas of a service in turn.
func (y system) connect(t *testing.T, from *replica, service string, to []*replica) func(context.Context) error {
	b := policy.WebRequest()
	if y.budget != nil {
		b = y.budget(service)
	}
	b.Dependency, b.DefaultSafety, b.Observe = service, policy.Idempotent, y.observe
	retrier, err := policy.NewRetrier(b, policy.WithObserver(from.observer))
	require.NoError(t, err)

	if to[0].overGRPC != nil {
		var cluster rig.Cluster
		for _, r := range to {
			cluster = append(cluster, r.overGRPC)
		}
		conn, _ := cluster.Dial(t, wiring.NewClient(t, retrier).DialOptions(rig.RoundRobin)...)
		return func(ctx context.Context) error { return invoke(ctx, conn, "/"+y.protoService(service)+"/Get", "") }
	}
	var turns atomic.Int64
	transport, err := httpretry.NewTransport(retrier, roundTrip(func(req *http.Request) (*http.Response, error) {
		r := to[int(turns.Add(1))%len(to)]
		if service == y.dead && r.unscraped.Load() {
			return nil, syscall.ECONNREFUSED
		}
		return r.overHTTP.RoundTrip(req)
	}))
	require.NoError(t, err)
	return func(ctx context.Context) error {
		_, err := download(ctx, transport, "http://"+service+"/")
		return err
	}
}

type roundTrip func(*http.Request) (*http.Response, error)

func (f roundTrip) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
