// Command server is a deduplicating server that the test in the directory above builds twice: against
// a released commit and against the working tree. So it may use only names that the first release exports.
//
// Usage: server SOCKET postgres|redis ADDRESS NAME
package main

import (
	"context"
	"log"
	"net"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/idempotency/redisstore"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

type server struct {
	testsvc.UnimplementedTestServiceServer
	// name goes into every answer, so that the test can tell which build ran the handler.
	name string
	pool *pgxpool.Pool
}

func main() {
	socket, kind, address := os.Args[1], os.Args[2], os.Args[3]
	s := &server{name: os.Args[4]}
	var store idempotency.Store
	if kind == "postgres" {
		s.pool = must(pgxpool.New(context.Background(), address))
		if err := pgstore.Migrate(context.Background(), s.pool); err != nil {
			log.Fatal(err)
		}
		store = must(pgstore.New(s.pool))
	} else {
		store = must(redisstore.New(redis.NewClient(&redis.Options{Network: "unix", Addr: address})))
	}
	once := must(idempotency.UnaryServerInterceptor(store, idempotency.OneTenant,
		idempotency.WithRequestID(), idempotency.WithMaxResultSize(1000), idempotency.WithLease(time.Hour)))

	g := grpc.NewServer(grpc.UnaryInterceptor(once))
	testsvc.RegisterTestServiceServer(g, s)
	g.RegisterService(&grpc.ServiceDesc{ServiceName: "released.Packed", Methods: []grpc.MethodDesc{{MethodName: "Put", Handler: s.put}}}, nil)
	log.Fatal(g.Serve(must(net.Listen("unix", socket))))
}

// Charge answers in the way that the request's note names.
func (s *server) Charge(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	reply := &testsvc.ChargeResponse{ChargeId: s.name, AmountCents: req.GetAmountCents()}
	switch req.GetNote() {
	case "metadata":
		if err := grpc.SetHeader(ctx, metadata.Pairs("made-by", s.name)); err != nil {
			return nil, err
		}
		return reply, grpc.SetTrailer(ctx, metadata.Pairs("cost-bin", "\x00\xff"+s.name))
	case "status":
		return nil, must(status.New(codes.FailedPrecondition, s.name).WithDetails(&errdetails.ErrorInfo{Reason: "NO_FUNDS"})).Err()
	case "permanent":
		return nil, policy.Permanent(status.Error(codes.Unavailable, s.name))
	case "oversized":
		reply.Receipt = make([]byte, 2000)
	case "transaction":
		if s.pool != nil {
			return reply, pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return pgstore.FinishTx(ctx, tx, reply) })
		}
	case "unfinished":
		if err := grpc.SendHeader(ctx, metadata.Pairs("made-by", s.name)); err != nil {
			return nil, err
		}
		select {}
	case "derived keys":
		return nil, status.Errorf(codes.Unavailable, "%q", derivedKeys(ctx, req))
	}
	return reply, nil
}

// put serves a request that is an Any.
func (s *server) put(_ any, ctx context.Context, decode func(any) error, once grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // gRPC fixes the order
	req := new(anypb.Any)
	if err := decode(req); err != nil {
		return nil, err
	}
	return once(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/released.Packed/Put"}, func(context.Context, any) (any, error) {
		return &testsvc.ChargeResponse{ChargeId: s.name}, nil
	})
}

// derivedKeys returns the keys that a handler's writes get. The writes go nowhere.
func derivedKeys(ctx context.Context, req *testsvc.ChargeRequest) (keys []string) {
	unary := must(interceptor.New(policy.WebRequest())).UnaryClientInterceptor()
	write := func(ctx context.Context, req proto.Message, opts ...grpc.CallOption) error {
		return unary(ctx, testsvc.TestService_Charge_FullMethodName, req, new(testsvc.ChargeResponse), nil,
			func(ctx context.Context, _ string, _, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
				keys = append(keys, metadata.ValueFromOutgoingContext(ctx, "idempotency-key")...)
				return nil
			}, opts...)
	}
	plain := func(ctx context.Context) error { return write(ctx, req) }
	for _, err := range []error{
		plain(ctx), plain(ctx), write(ctx, req, idempotency.Step("pay")), write(ctx, must(anypb.New(req))),
		policy.Do(ctx, policy.WebRequest(), plain), plain(ctx),
		policy.Do(ctx, policy.WebRequest(), plain, policy.WithKey("jobs", "7")),
	} {
		if err != nil {
			log.Fatal(err)
		}
	}
	return keys
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
