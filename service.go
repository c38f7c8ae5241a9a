package retrybudget

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/load"
	"github.com/retrybudget/retrybudget/internal/config/watch"
	"github.com/retrybudget/retrybudget/internal/debugpage"
	"github.com/retrybudget/retrybudget/policy"
)

// A Service holds the retry policy of one program, and keeps it in step with its file. It is safe for concurrent use.
type Service struct {
	config
	path string
	// limits is nil without WithLimits.
	limits *fileformat.Limits

	metrics     policy.Observer
	countReload func(error)
	page        *debugpage.Page

	server         *interceptor.Server
	serverObserves atomic.Bool
	stop           func()

	mu   sync.Mutex
	file *fileformat.File
	// changes says how file differs from the version before it.
	changes      []string
	dependencies map[string]*dependency
}

// Open reads the policy file at path, and follows it until [Service.Close]. It fails if the file has an error, or has a
// rule for a method that its service lacks. An error in a file is a [*policyfile.Error], with its line.
//
// A later version takes effect for all dependencies or for none. One that is wrong, or that drops a dependency which is
// in use, is logged and leaves the last good one in force.
func Open(path string, opts ...Option) (*Service, error) {
	settings, err := newConfig(opts)
	if err != nil {
		return nil, err
	}
	s := &Service{config: settings, path: path, page: debugpage.New(), dependencies: make(map[string]*dependency)}
	if s.limitsPath != "" {
		if s.limits, err = load.Limits(s.limitsPath); err != nil {
			return nil, err
		}
	}
	meters := otelretry.WithMeterProvider(s.meters)
	if s.metrics, err = otelretry.NewObserver(meters); err != nil {
		return nil, err
	}
	// One file serves every dependency, so its reloads are counted under none.
	if s.countReload, err = otelretry.NewReloadObserver("", meters); err != nil {
		return nil, err
	}
	if err := s.prepareServers(); err != nil {
		return nil, err
	}
	if s.stop, err = watch.Follow(path, s.interval, s.apply, s.report); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Service) prepareServers() (err error) {
	onPage := s.page.ServerObserver()
	s.server, err = interceptor.NewServer(slices.Concat([]interceptor.ServerOption{
		interceptor.ObserveWhile(s.serverObserves.Load), interceptor.WithServerLogger(s.logger),
		interceptor.WithServerObserver(s.metrics), interceptor.WithServerObserver(onPage),
	}, s.forServer)...)
	s.forHandlers = slices.Concat([]httpretry.HandlerOption{
		httpretry.ObserveWhile(s.serverObserves.Load), httpretry.WithHandlerLogger(s.logger),
		httpretry.WithHandlerObserver(s.metrics), httpretry.WithHandlerObserver(onPage),
	}, s.forHandlers)
	// The options are tried here, so that Handler cannot fail.
	_, handlerErr := httpretry.NewHandler(http.NotFoundHandler(), s.forHandlers...)
	return errors.Join(err, handlerErr)
}

// Close stops following the file. Connections, transports and servers go on under the last policy, and stay yours to
// close. It may be called again, and always returns nil.
func (s *Service) Close() error {
	s.stop()
	return nil
}

// Dial is grpc.NewClient with the dependency's policy installed around opts, as by [interceptor.Client.DialOptions].
// All connections to one dependency share its allowance. A name that the file lacks is an error that lists those it has.
// The balancer is yours to choose: see package failover.
func (s *Service) Dial(dependency, target string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	d, err := s.use(dependency)
	if err != nil {
		return nil, err
	}
	return grpc.NewClient(target, d.client.DialOptions(opts...)...)
}

// Transport returns an [http.RoundTripper] that makes the attempts of the dependency's policy through base, or through
// [http.DefaultTransport] if that is nil. Make one for each dependency and keep it.
func (s *Service) Transport(dependency string, base http.RoundTripper, opts ...httpretry.Option) (*httpretry.Transport, error) {
	d, err := s.use(dependency)
	if err != nil {
		return nil, err
	}
	return httpretry.NewTransport(d.retrier, base, opts...)
}

// Retrier returns the dependency's policy, which follows the file, for [policy.Retrier.Do] and [policy.Retrier.Keep].
// For an SDK that dials by itself, give it to [interceptor.New]. Do not Update it.
func (s *Service) Retrier(dependency string) (*policy.Retrier, error) {
	d, err := s.use(dependency)
	if err != nil {
		return nil, err
	}
	return d.retrier, nil
}

// ServerOptions returns options for grpc.NewServer that keep retries to one layer, followed by opts, as
// [interceptor.Server.ServerOptions] does. A deduplicator goes in opts.
func (s *Service) ServerOptions(opts ...grpc.ServerOption) []grpc.ServerOption {
	return s.server.ServerOptions(opts...)
}

// Handler is [Service.ServerOptions] for net/http: see [httpretry.NewHandler]. A nil next is [http.DefaultServeMux].
func (s *Service) Handler(next http.Handler) http.Handler {
	if next == nil {
		next = http.DefaultServeMux
	}
	handler, _ := httpretry.NewHandler(next, s.forHandlers...) // Open has tried the options.
	return handler
}

// DebugHandler serves a page that shows what is in force and what it is doing, as HTML or with ?format=json. It only
// reads, but it names your dependencies and their addresses and has no authentication, so serve it on an admin port.
func (s *Service) DebugHandler() http.Handler { return s.page }
