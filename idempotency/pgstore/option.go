package pgstore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// An Option configures a [Store].
type Option interface{ apply(*config) error }

type config struct {
	sweepInterval time.Duration
	logger        *slog.Logger
	renewalRoute  *pgxpool.Config
}

func newConfig(opts []Option) (config, error) {
	c := config{sweepInterval: time.Minute}
	for _, o := range opts {
		if o == nil {
			return c, errors.New("a pgstore.Option is nil")
		}
		if err := o.apply(&c); err != nil {
			return c, err
		}
	}
	return c, nil
}

type option func(*config) error

func (o option) apply(c *config) error { return o(c) }

// WithSweepInterval sets how often the Store calls [Store.DeleteExpired]. The default is a minute.
// Zero turns that off, for a job of your own.
func WithSweepInterval(interval time.Duration) Option {
	return option(func(c *config) error {
		if interval < 0 {
			return fmt.Errorf("WithSweepInterval needs a time that is not negative, not %v", interval)
		}
		c.sweepInterval = interval
		return nil
	})
}

// WithRenewalRoute connects by route to renew leases and to keep remembered values, in place of connecting as the pool does. Use it
// behind a pooler such as pgbouncer, where handlers that hold every server connection would starve the
// renewals. route comes from pgxpool.ParseConfig and must reach the same tables. Its sizes are ignored.
func WithRenewalRoute(route *pgxpool.Config) Option {
	return option(func(c *config) error {
		if !wasParsed(route) {
			return errors.New("WithRenewalRoute needs a config from pgxpool.ParseConfig")
		}
		c.renewalRoute = route
		return nil
	})
}

// wasParsed reports whether all of a config came from pgxpool.ParseConfig. pgx tells that only by panicking, and for the
// inner parts not until it connects, so this tries both with a config that cannot reach the network.
func wasParsed(route *pgxpool.Config) (ok bool) {
	defer func() { ok = recover() == nil }()
	route = route.Copy()
	route.MaxConns, route.MinConns, route.MinIdleConns, route.ConnConfig.Tracer = 1, 0, 0, nil
	route.ConnConfig.LookupFunc = func(context.Context, string) ([]string, error) { return nil, net.ErrClosed }
	route.ConnConfig.DialFunc = func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }
	_, _ = pgx.ConnectConfig(context.Background(), route.ConnConfig) // It always fails.
	if pool, err := pgxpool.NewWithConfig(context.Background(), route); err == nil {
		pool.Close()
	}
	return true
}

// WithLogger sends word of a failed sweep to logger. The default, and nil, is whatever slog.Default
// returns at the time.
func WithLogger(logger *slog.Logger) Option {
	return option(func(c *config) error {
		c.logger = logger
		return nil
	})
}
