package main

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var errFlaky = status.Error(codes.Unavailable, "flaky")

// A service is three replicas with one ledger and one store, which outlive their restarts.
type service struct {
	replicas [3]replica
	effects  []atomic.Int32
	once     grpc.UnaryServerInterceptor
}

// A replica keeps its address across restarts.
type replica struct {
	addr string
	grpc *grpc.Server
	sick atomic.Bool
}

// sharedStore hides that a memory store is local to a process, since every replica here is in this one.
type sharedStore struct{ idempotency.Store }

func (s *service) startEmpty() (err error) {
	s.once, err = idempotency.UnaryServerInterceptor(sharedStore{idempotency.NewMemoryStore()}, idempotency.OneTenant)
	if err != nil {
		return err
	}
	return s.startAll()
}

func (s *service) startAll() (err error) {
	for i := range s.replicas {
		err = errors.Join(err, s.start(&s.replicas[i]))
	}
	return err
}

func (s *service) start(r *replica) error {
	signals, err := interceptor.NewServer()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", cmp.Or(r.addr, "127.0.0.1:0"))
	if err != nil {
		return err
	}
	r.addr = listener.Addr().String()
	r.grpc = grpc.NewServer(signals.ServerOptions(grpc.ChainUnaryInterceptor(r.loseReplies, s.once), grpc.ChainStreamInterceptor(r.breakStreams))...)
	testsvc.RegisterTestServiceServer(r.grpc, &rig.Service{OnCharge: s.charge})
	go r.grpc.Serve(listener) //nolint:errcheck // it ends with Stop
	return nil
}

func (s *service) stop() {
	for i := range s.replicas {
		if server := s.replicas[i].grpc; server != nil {
			server.Stop()
		}
	}
}

func (s *service) resolver(scheme string) resolver.Builder {
	var state resolver.State
	for i := range s.replicas {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: s.replicas[i].addr})
	}
	builder := manual.NewBuilderWithScheme(scheme)
	builder.InitialState(state)
	return builder
}

// trouble makes one replica fail everything and then restart. Once in ten times, it stops them all instead.
func (s *service) trouble(n int) error {
	if n%10 == 1 {
		s.stop()
		time.Sleep(2500 * time.Millisecond)
		return s.startAll()
	}
	r := &s.replicas[n%len(s.replicas)]
	r.sick.Store(true)
	time.Sleep(500 * time.Millisecond)
	r.grpc.Stop()
	r.sick.Store(false)
	time.Sleep(100 * time.Millisecond)
	return s.start(r)
}

func (s *service) charge(_ context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	s.effects[req.GetAmountCents()].Add(1)
	return &testsvc.ChargeResponse{ChargeId: strconv.FormatInt(req.GetAmountCents(), 10)}, nil
}

func (s *service) duplicates() (n int) {
	for i := range s.effects {
		n += max(int(s.effects[i].Load())-1, 0)
	}
	return n
}

func flaky() bool { return rand.IntN(200) == 0 }

func (r *replica) loseReplies(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	reply, err := handler(ctx, req)
	if flaky() || r.sick.Load() {
		return nil, errFlaky
	}
	return reply, err
}

func (r *replica) breakStreams(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if flaky() || r.sick.Load() {
		return errFlaky
	}
	if !info.IsClientStream && flaky() {
		ss = &brokenStream{ServerStream: ss}
	}
	return handler(srv, ss)
}

// A brokenStream fails after its first message.
type brokenStream struct {
	grpc.ServerStream
	sent bool
}

func (s *brokenStream) SendMsg(m any) error {
	if s.sent {
		return errFlaky
	}
	s.sent = true
	return s.ServerStream.SendMsg(m)
}
