package dedup_test

import (
	"context"
	"crypto/rand"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// withPostgresServer is the set-up in docs/stores.md.
func withPostgresServer(pool *pgxpool.Pool, use func(*grpc.Server)) error {
	store, err := pgstore.New(pool)
	if err != nil {
		return err
	}
	defer store.Close()
	once, err := idempotency.UnaryServerInterceptor(store, idempotency.OneTenant)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(once))
	defer server.Stop()
	use(server)
	return nil
}

func TestTheDocumentedPostgresSetUpKeepsAReplyForTheNextServer(t *testing.T) {
	t.Parallel()
	pool := testdb.Pool(t, testdb.StartPostgres(t).Schema(t))
	require.NoError(t, pgstore.Migrate(t.Context(), pool))
	bank := &rig.Service{OnCharge: func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
		return &testsvc.ChargeResponse{ChargeId: rand.Text()}, nil
	}}

	var ids [2]string
	for i := range ids {
		require.NoError(t, withPostgresServer(pool, func(server *grpc.Server) {
			testsvc.RegisterTestServiceServer(server, bank)
			ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "order-1")
			reply, err := testsvc.NewTestServiceClient(retrytest.Connect(t, server)).Charge(ctx, new(testsvc.ChargeRequest))
			require.NoError(t, err)
			ids[i] = reply.GetChargeId()
		}))
	}
	assert.Equal(t, ids[0], ids[1])
}
