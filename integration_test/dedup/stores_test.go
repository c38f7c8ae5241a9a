package dedup_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/redisstore"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/policy"
)

// A backend returns an empty store, as two servers with connections of their own see it.
type backend func(t *testing.T) (a, b idempotency.Store)

func TestEveryStore(t *testing.T) {
	for name, start := range map[string]func(t *testing.T) backend{
		"memory": func(*testing.T) backend {
			return func(*testing.T) (a, b idempotency.Store) {
				store := idempotency.NewMemoryStore()
				return store, store
			}
		},
		"postgres": func(t *testing.T) backend {
			server := testdb.StartPostgres(t)
			return func(t *testing.T) (a, b idempotency.Store) {
				address := newLedger(t, server)
				return connect(t, address).store, connect(t, address).store
			}
		},
		"redis": func(t *testing.T) backend {
			server := testdb.StartRedis(t)
			return func(t *testing.T) (a, b idempotency.Store) { return onRedis(t, server), onRedis(t, server) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			open := start(t)
			t.Run("500 duplicates on two servers run once", func(t *testing.T) { manyDuplicates(t, open) })
			t.Run("odd text never collides", func(t *testing.T) { oddText(t, open) })
			t.Run("a stalled holder can neither save nor release", func(t *testing.T) { stalledHolder(t, open) })
			t.Run("an unreadable record is never run again", func(t *testing.T) { unreadableRecords(t, open) })
			t.Run("racing runs remember one value", func(t *testing.T) { racingRuns(t, open) })
			t.Run("a Confirmed call is retried only if it is durable", func(t *testing.T) { confirmed(t, open) })
		})
	}
}

func onRedis(t *testing.T, server *testdb.Redis) idempotency.Store {
	store, err := redisstore.New(server.Client(t), redisstore.WithPrefix(t.Name()), redisstore.WithDurable())
	require.NoError(t, err)
	return store
}

func manyDuplicates(t *testing.T, open backend) {
	const calls = 500
	var nodes [2]*node
	ready := make(chan struct{})
	h := numbered(func(context.Context) error {
		<-ready
		return nil
	})
	a, b := open(t)
	links := [...]*link{{Store: a}, {Store: b}}
	for i, l := range links {
		nodes[i] = setup{store: l}.serve(t, h)
	}
	var wg sync.WaitGroup
	for i := range calls {
		wg.Go(func() { assert.Equal(t, "1", nodes[i%2].pay(t.Context(), "k").id(t)) })
	}
	eventually(t, func() bool { return len(nodes[0].Arrivals(rig.Charge))+len(nodes[1].Arrivals(rig.Charge)) == calls })
	// While they wait, the store's connections serve other keys.
	for i, store := range []idempotency.Store{a, b} {
		assert.NoError(t, setup{store: store}.serve(t, numbered()).pay(t.Context(), fmt.Sprint(i)).err)
	}
	close(ready)
	wg.Wait()

	assert.EqualValues(t, 1, nodes[0].runs.Load()+nodes[1].runs.Load())
	assert.False(t, links[0].overlapped.Load() || links[1].overlapped.Load(), "the waiters of one server used two connections at once")
	t.Logf("%d trips to the store", links[0].trips.Load()+links[1].trips.Load())
}

func oddText(t *testing.T, open backend) {
	first := func(ctx context.Context, name string) string { return metadata.ValueFromIncomingContext(ctx, name)[0] }
	rename := func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		info.FullMethod = first(ctx, "method-bin")
		return next(ctx, req)
	}
	store, _ := open(t)
	n := setup{
		store: store, outside: []grpc.UnaryServerInterceptor{rename},
		scope: func(ctx context.Context) (string, error) { return first(ctx, "scope-bin"), nil },
	}.serve(t, numbered())

	long := strings.Repeat("k", 254)
	calls := [][3]string{{"a\x00", "b", "c"}, {"a", "\x00b", "c"}, {"a\x01b", "c", "d"}, {"\xff", "b", "c"}, {"\xfe", "b", "c"}}
	for _, s := range []string{"", ":", "/", "|", " ", "'", `"`, `\`, "{", "}", "%", "';--"} {
		calls = append(calls, [3]string{"a" + s + "b", "c", "d"}, [3]string{"a", "b" + s + "c", "d"}, [3]string{"a", "b", "c" + s + "d"})
	}
	for _, s := range []string{long + "1", long + "2", "{x}1", "{x}2", "k", "K"} {
		calls = append(calls, [3]string{s, "m", "k0"}, [3]string{"s", s, "k0"}, [3]string{"s", "m", s})
	}
	for range 2 {
		for i, c := range calls {
			ctx := metadata.AppendToOutgoingContext(t.Context(), "scope-bin", c[0], "method-bin", c[1])
			assert.Equal(t, fmt.Sprint(i+1), n.pay(ctx, c[2]).id(t), "%q", c)
		}
	}
}

// stall starts a call on a server that renews nothing, and returns once its handler has paused.
func stall(t *testing.T, store idempotency.Store, key string, h func(ctx context.Context, pause func()) (*response, error)) (resume func() answer) {
	l := &link{Store: store}
	l.cutRenewals.Store(true)
	paused, resumed := make(chan struct{}), make(chan struct{})
	n := setup{store: l, options: []idempotency.Option{idempotency.WithLease(100 * ms)}}.serve(t, func(ctx context.Context, _ *request) (*response, error) {
		return h(context.WithoutCancel(ctx), func() {
			close(paused)
			<-resumed
		})
	})
	result := n.payLater(t.Context(), key)
	select {
	case <-paused:
	case got := <-result:
		require.FailNow(t, "the call ended before it stalled", "%v", got.err)
	}
	return func() answer {
		close(resumed)
		got := <-result
		assert.Equal(t, "[lease_lost]", n.seen())
		return got
	}
}

func stalledHolder(t *testing.T, open backend) {
	a, b := open(t)
	for key, err := range map[string]error{"save": nil, "release": errDown} {
		resume := stall(t, a, key, func(_ context.Context, pause func()) (*response, error) {
			pause()
			return &response{ChargeId: "stale"}, err
		})
		// The stale holder wakes while the record is unfinished, when only the fence protects it.
		heir := setup{store: b}.serve(t, numbered(func(context.Context) error {
			assert.Equal(t, codes.Unavailable, resume().code())
			return nil
		}))
		assert.Equal(t, "11", heir.pay(t.Context(), key).id(t)+heir.pay(t.Context(), key).id(t))
		assert.Equal(t, "[executed replayed]", heir.seen())
	}
}

// A watchedStore remembers the last claim, and can spoil results on their way in.
type watchedStore struct {
	idempotency.Store
	last  atomic.Pointer[idempotency.Claim]
	spoil func([]byte) []byte
}

func (s *watchedStore) Claim(ctx context.Context, c idempotency.Claim) (idempotency.Entry, error) {
	s.last.Store(&c)
	return s.Store.Claim(ctx, c)
}

func (s *watchedStore) Finish(ctx context.Context, c idempotency.Claim, result []byte) error {
	return s.Store.Finish(ctx, c, s.spoil(result))
}

func unreadableRecords(t *testing.T, open backend) {
	store, _ := open(t)
	for text, spoil := range map[string]func([]byte) []byte{
		"corrupt":  func(b []byte) []byte { return b[:len(b)-1] },
		"format 2": func(b []byte) []byte { return append([]byte{2}, b[1:]...) },
	} {
		n := setup{store: &watchedStore{Store: store, spoil: spoil}}.serve(t, numbered())
		require.NoError(t, n.pay(t.Context(), text).err)
		for range 2 {
			got := n.pay(t.Context(), text)
			assert.Equal(t, codes.Internal, got.code())
			assert.ErrorContains(t, got.err, text)
		}
		assert.Equal(t, "[executed unreplayable unreplayable]", n.seen())
	}
}

func confirmed(t *testing.T, open backend) {
	store, _ := open(t)
	n := setup{store: store}.serve(t, numbered())
	b := policy.ScheduledJob()
	b.Safety, b.BaseDelay = policy.Confirmed, ms
	c := withBudget(t, n.server, b)
	n.Script(rig.Charge, retrytest.Fail(codes.Unavailable), retrytest.Pass(), retrytest.LoseReply())
	assert.Error(t, c.pay(t.Context(), "").err, "nothing is known of the server yet")
	assert.NoError(t, c.pay(t.Context(), "").err)
	got := c.pay(t.Context(), "")
	assert.Equal(t, store.Durable(), got.err == nil, "%v", got.err)
	n.ran(t, 2)
}

func TestStoreRestartsUnderLoad(t *testing.T) {
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		server := testdb.StartPostgres(t)
		db := connect(t, newLedger(t, server))
		replies := restartUnderLoad(t, &server.Process, &link{Store: db.store}, db.charge)
		assertReplayed(t, db.store, replies)
		assert.Equal(t, replies, db.entries(t))
	})
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		server := testdb.StartRedis(t)
		var effects atomic.Int32
		l := &link{Store: onRedis(t, server)}
		replies := restartUnderLoad(t, &server.Process, l, func(context.Context, *request) (*response, error) {
			return &response{ChargeId: fmt.Sprint(effects.Add(1))}, nil
		})
		eventually(t, func() bool { return l.unsaved.Load() == 0 })
		assertReplayed(t, l.Store, replies)
		assert.Len(t, replies, int(effects.Load()))
	})
}

// restartUnderLoad returns the charge id that each account was answered with.
func restartUnderLoad(t *testing.T, process *testdb.Process, l *link, h handler) map[string][]string {
	n := setup{store: l, options: []idempotency.Option{idempotency.WithLease(time.Second)}}.serve(t, func(ctx context.Context, req *request) (*response, error) {
		assert.NotEqual(t, "during", req.GetAccount())
		return h(ctx, req)
	})
	var (
		stop atomic.Bool
		p    = payer{clients: []caller{n.caller}}
		wg   sync.WaitGroup
	)
	wg.Go(func() { p.run(t, 8, func(int) bool { return !stop.Load() }) })
	progress := func() {
		from := p.answered.Load()
		eventually(t, func() bool { return p.answered.Load() >= from+100 })
	}
	func() {
		defer wg.Wait()
		defer stop.Store(true)
		for range 2 {
			progress()
			process.Crash()
			assert.Equal(t, codes.Unavailable, n.send(t.Context(), "during", &request{Account: "during"}).code())
			process.Start()
		}
		progress()
	}()
	assert.Equal(t, l.grants.Load(), n.runs.Load(), "claims granted, and runs")
	t.Logf("%d payments, %d resubmissions", len(p.replies), p.resubmitted.Load())
	return p.replies
}

// assertReplayed checks that a server which has seen none of the payments answers each from the store.
func assertReplayed(t *testing.T, store idempotency.Store, replies map[string][]string) {
	n := setup{store: store}.serve(t, numbered())
	for account, ids := range replies {
		assert.Equal(t, ids[0], n.send(t.Context(), account, &request{Account: account}).id(t))
	}
	n.ran(t, 0)
}

// A deafConn loses the next answer once deaf is set, as a connection that breaks just then does.
type deafConn struct {
	net.Conn
	deaf *atomic.Bool
}

func (c deafConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.deaf.Swap(false) {
		return 0, cmp.Or(c.Close(), io.EOF)
	}
	return n, err
}

func TestAReleaseThatGoRedisSendsTwice(t *testing.T) {
	var deaf atomic.Bool
	socket := testdb.StartRedis(t).Socket
	client := redis.NewClient(&redis.Options{Dialer: func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		return deafConn{conn, &deaf}, err
	}})
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	store, err := redisstore.New(client)
	require.NoError(t, err)

	aborted := status.Error(codes.Aborted, "a conflict")
	// The first release loads its script into Redis, so that the answer lost is that of one which ran.
	n := setup{store: store}.serve(t, numbered(rig.Fail(aborted), func(context.Context) error {
		deaf.Store(true)
		return aborted
	}))
	for range 2 {
		assert.Equal(t, codes.Aborted, n.pay(t.Context(), "k").code())
	}
	assert.False(t, deaf.Load())
	assert.Equal(t, "[released released]", n.seen())
}
