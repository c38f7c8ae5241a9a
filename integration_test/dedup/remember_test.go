package dedup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A market has a price that rises by one on every read.
type market struct{ reads atomic.Int64 }

func (m *market) read(context.Context) (*wrapperspb.Int64Value, error) {
	return wrapperspb.Int64(m.reads.Add(1)), nil
}

func (m *market) price(ctx context.Context, t *testing.T) int64 {
	price, err := idempotency.Remember(ctx, "price", m.read)
	assert.NoError(t, err)
	return price.GetValue()
}

// quote is a handler that tells its price in an error which allows a rerun.
func (m *market) quote(ctx context.Context, _ *request) (*response, error) {
	price, err := idempotency.Remember(ctx, "price", m.read)
	if err != nil {
		return nil, err
	}
	return nil, status.Error(codes.Aborted, fmt.Sprint(price.GetValue()))
}

func (a answer) text() string { return status.Convert(a.err).Message() }

func TestACheckoutWhosePriceMoves(t *testing.T) {
	for remember, charges := range map[bool]int{true: 1, false: 3} {
		bubble(t, fmt.Sprint("with Remember: ", remember), func(t *testing.T) {
			var m market
			bank := setup{store: retrytest.NewDurableStore()}.serve(t, numbered())
			toBank, ship := retrying(t, bank.server, policy.Keyed), numbered(rig.Fail(errDown), rig.Fail(errDown), succeed)
			shop := setup{outside: signals(t)}.serve(t, func(ctx context.Context, req *request) (*response, error) {
				cents := m.reads.Add(1)
				if remember {
					cents = m.price(ctx, t)
				}
				if err := toBank.send(ctx, "", &request{AmountCents: cents}).err; err != nil {
					return nil, err
				}
				return ship(ctx, req)
			})
			assert.Equal(t, "3", retrying(t, shop.server, policy.Keyed).pay(t.Context(), "").id(t))
			bank.ran(t, charges)
		})
	}
}

// racingRuns has each run read its own price before either saves one.
func racingRuns(t *testing.T, open backend) {
	var (
		m       market
		reading sync.WaitGroup
	)
	a, b := open(t)
	race := func(ctx context.Context, pause func()) (int64, error) {
		price, err := idempotency.Remember(ctx, "price", func(ctx context.Context) (*wrapperspb.Int64Value, error) {
			defer pause()
			return m.read(ctx)
		})
		return price.GetValue(), err
	}
	var stale int64
	resume := stall(t, a, "k", func(ctx context.Context, pause func()) (_ *response, err error) {
		stale, err = race(ctx, pause)
		return nil, errors.Join(err, errDown)
	})
	heir := setup{store: b}.serve(t, func(ctx context.Context, _ *request) (*response, error) {
		price, err := race(ctx, func() {})
		resume()
		return &response{AmountCents: price}, err
	})
	assert.EqualValues(t, 2, heir.pay(t.Context(), "k").GetAmountCents(), "the heir does not wait for the frozen run")
	assert.EqualValues(t, 2, stale)

	prices := make([]int64, 20)
	reading.Add(len(prices))
	many := setup{store: b}.serve(t, func(ctx context.Context, _ *request) (*response, error) {
		rig.InParallel(len(prices), func(i int) {
			var err error
			prices[i], err = race(ctx, func() { reading.Done(); reading.Wait() })
			assert.NoError(t, err)
		})
		return nil, errDown
	})
	assert.Equal(t, codes.Unavailable, many.pay(t.Context(), "many").code())
	rerun := setup{store: a}.serve(t, m.quote).pay(t.Context(), "many").text()
	for _, price := range prices {
		assert.Equal(t, rerun, fmt.Sprint(price))
	}
}

func TestRememberInAHandler(t *testing.T) {
	bubble(t, "keeps a value for its key and request alone", func(t *testing.T) {
		a, b, _ := pair(t, new(market).quote)
		got := []answer{
			a.pay(t.Context(), "k"), b.pay(t.Context(), "k"), a.pay(t.Context(), "other"),
			a.send(t.Context(), "k", &request{Note: "another"}), a.pay(t.Context(), ""), a.pay(t.Context(), ""), a.pay(t.Context(), "k"),
		}
		for i, want := range []string{"1", "1", "2", "3", "4", "5", "1"} {
			assert.Equal(t, want, got[i].text(), i)
		}
	})
	bubble(t, "outlasts the record of a late and slow rerun, and then expires", func(t *testing.T) {
		n, _, _ := pair(t, new(market).quote, idempotency.WithRetention(time.Minute))
		for _, want := range []string{"1", "1", "1", "2"} {
			assert.Equal(t, want, n.pay(t.Context(), "k").text())
			time.Sleep(74 * time.Second)
		}
	})
	bubble(t, "keeps no error, and leaves no record after one", func(t *testing.T) {
		n, _, l := pair(t, numbered(func(ctx context.Context) error {
			_, err := idempotency.Remember(ctx, "price", func(context.Context) (*response, error) { return new(response), errDeclined })
			assert.Same(t, errDeclined, err)
			_, err = idempotency.Remember(ctx, "tax", func(context.Context) (*response, error) { return nil, errDeclined })
			assert.Error(t, err)
			assert.EqualValues(t, 1, new(market).price(ctx, t))
			return nil
		}))
		require.NoError(t, n.pay(t.Context(), "k").err)
		assert.Zero(t, l.unsaved.Load())
	})
	bubble(t, "fails with Unavailable while the store is away, and uses no value that it has not saved", func(t *testing.T) {
		var (
			m   market
			log bytes.Buffer
			cut *atomic.Bool
		)
		n, _, l := pair(t, func(ctx context.Context, req *request) (*response, error) {
			cut.Store(true)
			defer cut.Store(false)
			return m.quote(ctx, req)
		}, logTo(&log))
		for _, cut = range []*atomic.Bool{&l.cut, &l.cutSaves} {
			got := n.pay(t.Context(), "k")
			assert.Equal(t, codes.Unavailable, got.code())
			assert.NotContains(t, got.text(), "db.internal")
		}
		assert.Contains(t, log.String(), "db.internal")
		cut = new(atomic.Bool)
		assert.Equal(t, "2", n.pay(within(t, ms), "k").text())
	})
	bubble(t, "blames the store only if its caller is still waiting", func(t *testing.T) {
		var log bytes.Buffer
		store := &hangsOnValues{Store: idempotency.NewMemoryStore()}
		n := setup{store: store, options: []idempotency.Option{logTo(&log)}}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			ctx, cancel := context.WithTimeout(ctx, time.Duration(req.GetAmountCents())*time.Second)
			defer cancel()
			return new(market).quote(ctx, req)
		})
		assert.Equal(t, codes.DeadlineExceeded, n.send(t.Context(), "k", &request{AmountCents: 1}).code())
		assert.Empty(t, log.String())
		assert.Equal(t, codes.Unavailable, n.send(t.Context(), "k", &request{AmountCents: 20}).code())
	})
	bubble(t, "keeps a value for its run though the store evicts it", func(t *testing.T) {
		var m market
		store, err := idempotency.NewLimitedMemoryStore(idempotency.MemoryLimit{Bytes: 1024})
		require.NoError(t, err)
		other := setup{store: store}.serve(t, numbered())
		assert.NoError(t, setup{store: store}.serve(t, numbered(func(ctx context.Context) error {
			first := m.price(ctx, t)
			for i := range 10 {
				other.pay(t.Context(), fmt.Sprint(i))
			}
			assert.Equal(t, first, m.price(ctx, t))
			return nil
		})).pay(t.Context(), "k").err)
	})
	bubble(t, "gives the writes inside it keys of their own", func(t *testing.T) {
		bank := setup{}.serve(t, numbered())
		toBank, crash := retrying(t, bank.server, policy.Keyed), numbered(rig.Fail(errDown), succeed)
		shop := setup{}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			_, err := idempotency.Remember(ctx, "deposit", func(ctx context.Context) (*response, error) { return toBank.Charge(ctx, req) })
			assert.NoError(t, err)
			if _, err := crash(ctx, req); err != nil {
				return nil, err
			}
			return toBank.Charge(ctx, req)
		})
		assert.Equal(t, "2", retrying(t, shop.server, policy.Keyed).pay(t.Context(), "").id(t))
	})
}

// hangsOnValues never answers the claim of a value, which has no fingerprint.
type hangsOnValues struct{ idempotency.Store }

func (s hangsOnValues) Claim(ctx context.Context, c idempotency.Claim) (idempotency.Entry, error) {
	if c.Fingerprint == [32]byte{} {
		return idempotency.Entry{}, work(time.Hour)(ctx)
	}
	return s.Store.Claim(ctx, c)
}

func TestRememberInsideTransactionsThatFillThePool(t *testing.T) {
	t.Parallel()
	db := connect(t, newLedger(t, testdb.StartPostgres(t)))
	handlers := int(db.pool.Config().MaxConns)
	var claimed, begun sync.WaitGroup
	claimed.Add(handlers)
	begun.Add(handlers)
	n := setup{store: db.store}.serve(t, numbered(func(ctx context.Context) error {
		claimed.Done()
		claimed.Wait()
		return pgx.BeginFunc(ctx, db.pool, func(pgx.Tx) error {
			begun.Done()
			begun.Wait()
			_, err := idempotency.Remember(ctx, "price", new(market).read)
			return err
		})
	}))
	rig.InParallel(handlers, func(i int) { assert.NoError(t, n.pay(t.Context(), fmt.Sprint(i)).err) })
}

func TestRememberRefusesBadInput(t *testing.T) {
	check := func(t *testing.T, limit int) func(context.Context) error {
		return func(ctx context.Context) error {
			text := func(name, value string) error {
				_, err := idempotency.Remember(ctx, name, func(context.Context) (*wrapperspb.StringValue, error) { return wrapperspb.String(value), nil })
				return err
			}
			assert.ErrorContains(t, text("", "a"), "needs a name")
			assert.ErrorContains(t, text("bad", "\xff"), "cannot be encoded")
			assert.ErrorContains(t, text("big", strings.Repeat("a", limit)), fmt.Sprint("size limit of ", limit))
			assert.NoError(t, text("big", strings.Repeat("a", limit-100)))
			_, err := idempotency.Remember(ctx, "big", new(market).read)
			assert.ErrorContains(t, err, "give each value its own name")
			return nil
		}
	}
	bubble(t, "in a handler", func(t *testing.T) {
		assert.NoError(t, with(idempotency.WithMaxResultSize(500)).serve(t, numbered(check(t, 500))).pay(t.Context(), "k").err)
	})
	bubble(t, "in a Do", func(t *testing.T) { assert.NoError(t, policy.Do(t.Context(), policy.WebRequest(), check(t, 1<<20))) })
}

func TestRememberWithNoStore(t *testing.T) {
	bubble(t, "lasts for the runs of the outermost Do, and hands out copies", func(t *testing.T) {
		var m market
		for want := range int64(2) {
			runs := 0
			got, err := policy.DoValue(t.Context(), policy.MessageHandler(), func(ctx context.Context) (int64, error) {
				price, err := policy.DoValue(ctx, policy.WebRequest(), func(ctx context.Context) (*wrapperspb.Int64Value, error) {
					return idempotency.Remember(ctx, "price", m.read)
				})
				require.NoError(t, err)
				if runs++; runs < 3 {
					price.Value = -1
					return 7, errDown
				}
				return price.GetValue(), nil
			})
			assert.NoError(t, err)
			assert.Equal(t, want+1, got)
		}
	})
	bubble(t, "keeps apart the work of each key", func(t *testing.T) {
		var m market
		assert.NoError(t, policy.Do(t.Context(), policy.ScheduledJob(), func(ctx context.Context) error {
			for i, key := range []string{"a", "b", "a"} {
				got, _ := policy.DoValue(ctx, policy.WebRequest(), func(ctx context.Context) (int64, error) {
					return m.price(ctx, t), nil
				}, policy.WithKey("orders", key))
				assert.EqualValues(t, 1+i%2, got)
			}
			return nil
		}))
	})
	bubble(t, "only runs the function anywhere else", func(t *testing.T) {
		var m market
		assert.Equal(t, []int64{1, 2}, []int64{m.price(t.Context(), t), m.price(t.Context(), t)})
	})
	bubble(t, "DoValue gives the zero value with an error", func(t *testing.T) {
		got, err := policy.DoValue(t.Context(), policy.WebRequest(), func(context.Context) (int, error) { return 7, errDeclined })
		assert.Same(t, errDeclined, err)
		assert.Zero(t, got)
	})
}

func TestAShutdownThatClosesAHandlersConnectionReleasesItsKey(t *testing.T) {
	for name, fault := range map[string]retrytest.Fault{"in an attempt": retrytest.Hang(), "between two": retrytest.PushBack(time.Second)} {
		bubble(t, name, func(t *testing.T) {
			bank := setup{}.serve(t, numbered())
			bank.Script(rig.Charge, fault)
			conn := bank.server.Dial(t, wiring.NewClient(t, policy.WebRequest()).DialOptions()...)
			time.AfterFunc(500*ms, func() { assert.NoError(t, conn.Close()) })
			shop := setup{}.serve(t, numbered(func(ctx context.Context) error {
				return caller{testsvc.NewTestServiceClient(conn)}.pay(ctx, "").err
			}, succeed))
			assert.Equal(t, codes.Canceled, shop.pay(t.Context(), "k").code())
			assert.Equal(t, "2", shop.pay(t.Context(), "k").id(t))
		})
	}
}

func TestAnInternalError(t *testing.T) {
	const warning = "will be replayed to every duplicate"
	errInternal := status.Error(codes.Internal, "secret: the database is down")
	bubble(t, "is replayed, and the log says so once", func(t *testing.T) {
		var log bytes.Buffer
		n := with(logTo(&log)).serve(t, numbered(rig.Fail(errDeclined), rig.Fail(policy.Permanent(errInternal)), rig.Fail(errInternal)))
		n.pay(t.Context(), "declined")
		n.pay(t.Context(), "permanent")
		assert.Empty(t, log.String())
		for _, key := range []string{"a", "a", "b"} {
			assert.Equal(t, codes.Internal, n.pay(t.Context(), key).code())
			time.Sleep(time.Minute)
		}
		n.ran(t, 4)
		assert.Equal(t, 1, strings.Count(log.String(), warning))
		assert.Contains(t, log.String(), "WithRerunOn")
		assert.NotContains(t, log.String(), "secret")
	})
	bubble(t, "releases its key under WithRerunOn", func(t *testing.T) {
		var log bytes.Buffer
		n := with(logTo(&log), idempotency.WithRerunOn(codes.Internal), idempotency.WithRerunOn(codes.Unknown)).
			serve(t, numbered(rig.Fail(errInternal), rig.Fail(errCut), rig.Fail(errDown), succeed))
		for range 3 {
			assert.Error(t, n.pay(t.Context(), "k").err)
		}
		assert.Equal(t, "4", n.pay(t.Context(), "k").id(t))
		assert.Empty(t, log.String())
	})
	t.Run("WithRerunOn takes only the codes of errors", func(t *testing.T) {
		for _, code := range []codes.Code{codes.OK, 17} {
			_, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant, idempotency.WithRerunOn(code))
			assert.ErrorContains(t, err, "WithRerunOn")
		}
	})
}
