package dedup_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// childVariable makes the test binary a server. It holds a life.
const childVariable = "RETRYBUDGET_TEST_SERVER"

// A life is one server process. It is killed as payment number Survives+1 reaches KilledAt;
// the others in flight die wherever they are.
type life struct {
	Database, Socket string
	Deduplicate      bool
	KilledAt         point
	Survives         int32
}

var points = []point{beforeEffect, afterEffect, beforeCommit, afterCommit}

func TestCrashes(t *testing.T) {
	payments := underrace.Shrink(2000, 1200)
	server := testdb.StartPostgres(t)

	t.Run("each payment is in the ledger once, as its reply says", func(t *testing.T) {
		replies, entries := payThroughCrashes(t, server, payments, true)
		assert.Len(t, replies, payments)
		assert.Equal(t, replies, entries)
	})
	t.Run("without deduplication some are there twice", func(t *testing.T) {
		_, entries := payThroughCrashes(t, server, payments, false)
		assert.Len(t, entries, payments)
		extra := 0
		for _, ids := range entries {
			extra += len(ids) - 1
		}
		assert.Positive(t, extra)
		t.Logf("%d entries too many", extra)
	})
}

func payThroughCrashes(t *testing.T, server *testdb.Postgres, payments int, deduplicate bool) (replies, entries map[string][]string) {
	var (
		database, dir = newLedger(t, server), testdb.Dir(t)
		p             payer
		kills         [2]map[point]int
		supervisors   sync.WaitGroup
	)
	ctx, stop := context.WithCancel(t.Context())
	defer supervisors.Wait()
	defer stop()
	for i := range kills {
		socket := filepath.Join(dir, fmt.Sprint(i))
		supervisors.Go(func() {
			kills[i] = supervise(ctx, t, life{Database: database, Socket: socket, Deduplicate: deduplicate})
		})
		conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 10 * ms, Multiplier: 1, MaxDelay: 10 * ms}, MinConnectTimeout: time.Minute}))
		require.NoError(t, err)
		defer conn.Close() //nolint:errcheck // it fails only if closed twice
		p.clients = append(p.clients, caller{testsvc.NewTestServiceClient(conn)})
	}
	p.run(t, 32, func(n int) bool { return n <= payments })
	stop()
	supervisors.Wait()

	for _, at := range points {
		assert.GreaterOrEqual(t, kills[0][at]+kills[1][at], 3, "kills %s", at)
	}
	t.Logf("kills: %v; %d resubmissions", kills, p.resubmitted.Load())
	return p.replies, connect(t, database).entries(t)
}

// supervise starts the server anew each time that it dies, until ctx ends, and counts the deaths.
func supervise(ctx context.Context, t *testing.T, l life) map[point]int {
	kills := map[point]int{}
	for n := 0; ; n++ {
		l.KilledAt, l.Survives = points[n%len(points)], int32(30+n*7%40)
		output, err := live(ctx, l)
		if ctx.Err() != nil || !assert.EqualError(t, err, "signal: killed", output) || !assert.Equal(t, string(l.KilledAt), output) {
			return kills
		}
		kills[l.KilledAt]++
	}
}

func live(ctx context.Context, l life) (output string, err error) {
	settings, err := json.Marshal(l)
	if err != nil {
		return "", err
	}
	var (
		cmd  = testdb.Command(os.Args[0])
		said strings.Builder
	)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), childVariable+"="+string(settings)), &said, &said
	if err := cmd.Start(); err != nil {
		return "", err
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	err = cmd.Wait()
	return said.String(), err
}

// serveUntilKilled is the child's main function.
func serveUntilKilled(settings string) error {
	var l life
	if err := json.Unmarshal([]byte(settings), &l); err != nil {
		return err
	}
	self, err := os.FindProcess(os.Getpid())
	if err != nil {
		return err
	}
	db := new(ledger)
	if db.pool, err = pgxpool.New(context.Background(), l.Database); err != nil {
		return err
	}
	var passed atomic.Int32
	db.pauseAt(l.KilledAt, func() {
		if passed.Add(1) == l.Survives+1 {
			fmt.Print(l.KilledAt)
			_ = self.Kill() // SIGKILL
			select {}
		}
	})

	var options []grpc.ServerOption
	if l.Deduplicate {
		if db.store, err = pgstore.New(db.pool); err != nil {
			return err
		}
		once, err := idempotency.UnaryServerInterceptor(db.store, idempotency.OneTenant, idempotency.WithLease(250*ms))
		if err != nil {
			return err
		}
		options = append(options, grpc.ChainUnaryInterceptor(once))
	}
	_ = os.Remove(l.Socket) // the last life's, if there was one
	listener, err := net.Listen("unix", l.Socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer(options...)
	testsvc.RegisterTestServiceServer(server, &rig.Service{OnCharge: db.charge})
	return server.Serve(listener)
}
