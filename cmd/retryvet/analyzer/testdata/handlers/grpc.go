package handlers

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"example.com/shop/helpers"
)

type server struct {
	pb.UnimplementedHealthServer
	next     pb.HealthClient
	store    *helpers.Store
	lifetime context.Context
	once     sync.Once
	hooks    []func()
}

func (s *server) Check(ctx context.Context, req *pb.HealthCheckRequest) (*pb.HealthCheckResponse, error) {
	s.next.Check(context.Background(), req) // want `^context: s?.*Check makes a gRPC call that does not descend.*; pass ctx, through context.WithoutCancel`

	short, cancel := context.WithTimeout(context.TODO(), time.Second)
	defer cancel()
	s.next.Check(metadata.AppendToOutgoingContext(short, "k", "v"), req) // want `context:`

	s.store.Ping(context.Background())             // want `context: Ping`
	s.store.Ping(helpers.Fresh())                  // want `context:`
	helpers.NewPinger().Ping(context.Background()) // want `context:`
	s.store.PingAlone()                            // want `context:`
	s.refresh()                                    // want `context:`
	defer s.refresh()                              // want `context: s.refresh makes a gRPC call \(in grpc.go line \d+\)`
	go s.refresh()                                 // want `context:`
	go func() {
		s.next.Check(short, req) // want `context:`
	}()
	go func(ctx context.Context) { s.store.Ping(ctx) }(context.Background()) // want `context:`

	g, fresh := errgroup.WithContext(context.Background())
	g.Go(func() error { return s.store.Ping(fresh) }) // want `context:`
	g.Go(s.store.PingAlone)                           // want `context:`
	WithLock(s.store.PingAlone)                       // want `context:`
	return nil, g.Wait()
}

func (s *server) Watch(req *pb.HealthCheckRequest, stream pb.Health_WatchServer) error {
	s.next.Watch(context.Background(), req) // want `context:.*pass stream.Context\(\)`
	s.next.Watch(stream.Context(), req)
	return nil
}

func (s *server) List(ctx context.Context, _ *pb.HealthListRequest) (*pb.HealthListResponse, error) {
	if ctx == nil {
		ctx = context.Background()
	}
	s.store.Ping(ctx)
	s.store.Ping(context.WithoutCancel(ctx))
	s.store.Ping(merge(context.Background(), ctx))
	s.store.Ping(s.lifetime)
	s.store.Audit()
	s.once.Do(s.refresh)
	s.hooks = append(s.hooks, func() { s.refresh() })
	time.AfterFunc(time.Hour, s.refresh)
	go s.refreshForEver()
	s.startRefresh()
	WithHook(s.refresh)
	s.withCleanUp()
	sleep(context.Background())
	return s.next.List(ctx, nil)
}

func merge(_, values context.Context) context.Context { return values }

func WithLock(fn func() error) error { return fn() }

func WithHook(fn func()) any { return fn }

func sleep(ctx context.Context) { <-ctx.Done() }

func (s *server) refresh() { s.next.Check(context.Background(), nil) }

func (s *server) withCleanUp() { defer s.refresh() }

func (s *server) startRefresh() { go s.refresh() }

func (s *server) refreshForEver() {
	for range time.Tick(time.Minute) {
		s.refresh()
	}
}

func (s *server) authorize(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	s.refresh() // want `context:`
	return next(ctx, req)
}

// A wrapper has a method like a handler's, but does not implement the service.
type wrapper struct{ next pb.HealthClient }

func (w wrapper) Check(_ context.Context, req *pb.HealthCheckRequest) (*pb.HealthCheckResponse, error) {
	return w.next.Check(context.Background(), req)
}

func startUp(s *server) { s.next.Check(context.Background(), nil) }

func dropping(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if req == nil {
		return next(context.WithoutCancel(ctx), req)
	}
	return next(helpers.Fresh(), req) // want `^context: next runs the handler with.*; pass ctx$`
}

var (
	root     = context.Background()
	replaced = context.Background()
	Exported = context.Background()
)

func replace(ctx context.Context) { replaced = ctx }

func (s *server) usesGlobals(context.Context, any, *grpc.UnaryServerInfo, grpc.UnaryHandler) {
	s.store.Ping(root) // want `context:`

	s.store.Ping(replaced)
	s.store.Ping(Exported)
}
