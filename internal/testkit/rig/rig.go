// Package rig sets up real gRPC servers and clients over bufconn, for this module's tests.
// Inside a synctest bubble they run on its clock. ServeTCP is for tests that need real sockets.
package rig

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// TB is what the rig needs of a test.
type TB interface {
	require.TestingT
	Cleanup(func())
}

// ErrRefused is the dial error of a Server that is stopped.
var ErrRefused = errors.New("connection refused")

// A Server can be stopped and started again at the same address. It stops when the test ends.
type Server struct {
	register func(*grpc.Server)
	opts     []grpc.ServerOption
	listen   func() listener

	mu       sync.Mutex
	server   *grpc.Server
	listener listener
}

// A listener can also be dialled.
type listener interface {
	net.Listener
	DialContext(context.Context) (net.Conn, error)
}

type tcpListener struct{ net.Listener }

func (l tcpListener) DialContext(ctx context.Context) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())
}

// pipeBytes is as much as grpc-go writes at once. More would only slow the tests that dial thousands of connections.
const pipeBytes = 32 << 10

type memoryListener struct{ *bufconn.Listener }

// dialling lets one bufconn be dialled at a time. Each dial starts timers that are due at once, and in Go 1.26 the
// race detector can crash when two goroutines of a bubble do that together.
var dialling sync.Mutex

func (l memoryListener) DialContext(ctx context.Context) (net.Conn, error) {
	dialling.Lock()
	defer dialling.Unlock()
	return l.Listener.DialContext(ctx)
}

func listenTCP(t TB) listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return tcpListener{l}
}

// Serve starts a Server for the test service.
func Serve(t TB, service testsvc.TestServiceServer, opts ...grpc.ServerOption) *Server {
	return ServeAny(t, registering(service), opts...)
}

// ServeTCP is Serve on loopback TCP, and so on the real clock.
func ServeTCP(t TB, service testsvc.TestServiceServer, opts ...grpc.ServerOption) *Server {
	return ServeAnyTCP(t, registering(service), opts...)
}

// ServeAnyTCP is ServeAny on loopback TCP.
func ServeAnyTCP(t TB, register func(*grpc.Server), opts ...grpc.ServerOption) *Server {
	return serve(t, register, func() listener { return listenTCP(t) }, opts)
}

func registering(service testsvc.TestServiceServer) func(*grpc.Server) {
	return func(s *grpc.Server) { testsvc.RegisterTestServiceServer(s, service) }
}

// ServeAny starts a Server for whatever register adds.
func ServeAny(t TB, register func(*grpc.Server), opts ...grpc.ServerOption) *Server {
	return serve(t, register, func() listener { return memoryListener{bufconn.Listen(pipeBytes)} }, opts)
}

func serve(t TB, register func(*grpc.Server), listen func() listener, opts []grpc.ServerOption) *Server {
	s := &Server{register: register, listen: listen, opts: append([]grpc.ServerOption{grpc.WaitForHandlers(true)}, opts...)}
	s.Start()
	t.Cleanup(s.Stop)
	return s
}

// Start starts a Server that is stopped.
func (s *Server) Start() {
	server, listener := grpc.NewServer(s.opts...), s.listen()
	s.register(server)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.server, s.listener = server, listener
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
}

// Stop breaks the connections and waits for the handlers.
func (s *Server) Stop() {
	s.mu.Lock()
	server := s.server
	s.server, s.listener = nil, nil
	s.mu.Unlock()
	if server != nil {
		server.Stop()
	}
}

// Dial returns a connection to the Server that closes when the test ends.
func (s *Server) Dial(t TB, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///rig", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(s.dial),
	}, opts...)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() }) // a test may have closed it already
	return conn
}

// Client is Dial with the test service's client on top.
func (s *Server) Client(t TB, opts ...grpc.DialOption) testsvc.TestServiceClient {
	return testsvc.NewTestServiceClient(s.Dial(t, opts...))
}

func (s *Server) dial(ctx context.Context, _ string) (net.Conn, error) { return s.DialConn(ctx) }

// Address returns where a running Server listens.
func (s *Server) Address() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.listener.Addr().String()
}

// DialConn returns a bare connection to the Server, for a dialer that wraps it.
func (s *Server) DialConn(ctx context.Context) (net.Conn, error) {
	s.mu.Lock()
	listener := s.listener
	s.mu.Unlock()
	if listener == nil {
		return nil, ErrRefused
	}
	return listener.DialContext(ctx)
}

// Reset breaks the connections, as the network might. The Server stays up, and accepts new ones at once.
func (s *Server) Reset() {
	s.mu.Lock()
	old := s.server
	s.mu.Unlock()
	s.Start()
	old.Stop()
}
