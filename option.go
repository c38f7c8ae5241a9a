package retrybudget

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
)

// An Option configures [Open].
type Option interface{ apply(*config) error }

type config struct {
	limitsPath string
	interval   time.Duration
	logger     *slog.Logger
	meters     metric.MeterProvider

	forRetriers []policy.Option
	forServer   []interceptor.ServerOption
	forHandlers []httpretry.HandlerOption
}

func newConfig(opts []Option) (config, error) {
	c := config{interval: time.Second}
	for _, o := range opts {
		if o == nil {
			return c, errors.New("an Option is nil")
		}
		if err := o.apply(&c); err != nil {
			return c, err
		}
	}
	return c, nil
}

type option func(*config) error

func (o option) apply(c *config) error { return o(c) }

// WithLimits holds the policy to the limits file at path, which is read once. A policy that breaks them fails Open, and
// is refused on a reload.
func WithLimits(path string) Option {
	return option(func(c *config) error {
		// An environment variable that was never set, or a second option, must not switch the platform's limits off.
		if path == "" || c.limitsPath != "" {
			return errors.New("WithLimits needs a path, and can be given only once")
		}
		c.limitsPath = path
		return nil
	})
}

// WithMeterProvider sends the metrics to provider. The default, and nil, is OpenTelemetry's global one.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return option(func(c *config) error {
		c.meters = provider
		return nil
	})
}

// WithLogger sends the log of decisions, signals and reloads to logger. The default, and nil, is whatever slog.Default
// returns at the time.
func WithLogger(logger *slog.Logger) Option {
	return option(func(c *config) error {
		c.logger = logger
		return nil
	})
}

// WithReloadInterval sets how often the policy file is read. A change takes effect after two readings. The default is
// one second.
func WithReloadInterval(interval time.Duration) Option {
	return option(func(c *config) error {
		if interval <= 0 {
			return fmt.Errorf("WithReloadInterval needs a positive duration, not %v", interval)
		}
		c.interval = interval
		return nil
	})
}

// WithRetrierOptions adds options, such as [policy.WithCorrelationID], for the calls to every dependency.
func WithRetrierOptions(opts ...policy.Option) Option {
	return option(func(c *config) error {
		c.forRetriers = append(c.forRetriers, opts...)
		return nil
	})
}

// WithServerOptions adds options, such as [interceptor.WithScope], for what [Service.ServerOptions] installs.
func WithServerOptions(opts ...interceptor.ServerOption) Option {
	return option(func(c *config) error {
		c.forServer = append(c.forServer, opts...)
		return nil
	})
}

// WithHandlerOptions adds options, such as [httpretry.WithScope], for [Service.Handler].
func WithHandlerOptions(opts ...httpretry.HandlerOption) Option {
	return option(func(c *config) error {
		c.forHandlers = append(c.forHandlers, opts...)
		return nil
	})
}
