package loops

import (
	"os"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"example.com/shop/helpers"
	"example.com/shop/helpers/again"
	"example.com/shop/stubs"
)

func callsInOtherPackages(s *helpers.Store, conn *grpc.ClientConn) {
	for s.Ping(ctx) != nil { // want `loop: s.Ping makes a gRPC call`
	}
	for !s.Alive(ctx) { // want `loop:`
	}
	for {
		if more, _ := s.Once(ctx); !more { // want `loop:`
			break
		}
	}
	for stubs.Call(ctx, conn) != nil { // want `loop:`
	}
	for again.Traced(ping) != nil { // want `loop:`
	}

	for s.Alive(ctx) {
	}
	for s.Save(ctx, os.Remove("lock")) != nil {
	}
}

type pinging interface{ ping() error }

type remote struct{}

func (remote) ping() error { return ping() }

var local pinging = remote{}

func behindInterfaces(only helpers.Pinger, either helpers.Source) {
	for local.ping() != nil { // want `loop:`
	}
	for only.Ping(ctx) != nil { // want `loop:`
	}

	for either.Ping(ctx) != nil {
	}
}

type pool interface {
	WithClient(func(pb.HealthClient) error) error
	Register(func() error) error
}

func lentClient(p pool) {
	for p.WithClient(func(pb.HealthClient) error { return ping() }) != nil { // want `loop:`
	}

	for p.Register(ping) != nil {
	}
}

type job struct{ run func() error }

func pinger() func() error { return func() error { return ping() } }

func loopsInOtherPackages(s *helpers.Store) {
	again.Do(ping)                                                                           // want `^loop: again.Do repeats a gRPC call when it fails.*policy.Do`
	again.Do(s.PingAlone)                                                                    // want `loop:`
	again.Do(pinger())                                                                       // want `loop:`
	again.Do(job{run: ping}.run)                                                             // want `loop:`
	go again.Do(func() error { return ping() })                                              // want `loop:`
	again.Value(func() (any, error) { return client.Check(ctx, req) })                       // want `loop:`
	again.Policy[*pb.HealthCheckResponse]{}.Run(func(int) (*pb.HealthCheckResponse, error) { // want `loop:`
		return client.Check(ctx, req)
	})

	again.Do(func() error { return os.Remove("lock") })
	again.Traced(ping)
	again.Forever(ping)
	again.First(nil, func(string) error { return ping() })
	again.Excused(ping)
	again.Transact(func(*again.Tx) error { return ping() })
}

func localHelper() {
	twice := func(fn func() error) {
		for range 2 {
			if fn() == nil {
				return
			}
		}
	}
	twice(ping) // want `loop: twice`
}

type (
	asserted   interface{ probe() error }
	accidental interface{ probe() error }
)

func (remote) probe() error { return ping() }

var _ asserted = remote{}

func withoutConstructor(declared asserted, undeclared accidental) {
	for declared.probe() != nil { // want `loop:`
	}

	for undeclared.probe() != nil {
	}
}
