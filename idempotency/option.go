package idempotency

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// An Option configures [UnaryServerInterceptor].
type Option interface{ apply(*config) error }

type config struct {
	methods, required selector.Matcher
	requestID         bool
	fingerprint       keys.Fingerprinter

	detach, lease, retention time.Duration
	maxResult, maxDetached   int
	rerunOn                  []codes.Code

	logger    *slog.Logger
	observers []func(context.Context, Event)
}

const (
	shortestLease    = 100 * time.Millisecond
	defaultMaxResult = 1 << 20
)

func newConfig(opts []Option) (config, error) {
	c := config{
		detach: 30 * time.Second, lease: 10 * time.Second, retention: 24 * time.Hour,
		maxResult: defaultMaxResult, maxDetached: 1000,
	}
	for _, o := range opts {
		if o == nil {
			return c, errors.New("an Option is nil")
		}
		if err := o.apply(&c); err != nil {
			return c, err
		}
	}
	if c.retention < c.lease {
		return c, fmt.Errorf("WithRetention needs at least the lease of %v, not %v", c.lease, c.retention)
	}
	return c, nil
}

type option func(*config) error

func (o option) apply(c *config) error { return o(c) }

// WithMethods covers only the calls that match. The default is every unary method.
// A method whose idempotency_level calls it safe to repeat is never covered.
func WithMethods(match selector.Matcher) Option {
	return option(func(c *config) error {
		if match == nil {
			return errors.New("WithMethods needs a Matcher")
		}
		c.methods = match
		return nil
	})
}

// WithRequiredKey fails the covered calls that match with InvalidArgument if they have no key.
// By default such a call runs, unprotected. Leave health checks out: they have no key.
func WithRequiredKey(match selector.Matcher) Option {
	return option(func(c *config) error {
		if match == nil {
			return errors.New("WithRequiredKey needs a Matcher")
		}
		c.required = match
		return nil
	})
}

// WithRequestID takes the key from the request's string field request_id, as in AIP-155.
// Where that is empty or absent, the key in the metadata counts.
func WithRequestID() Option {
	return option(func(c *config) error {
		c.requestID = true
		return nil
	})
}

// WithFingerprint says what makes two requests the same: they are if fingerprint returns the same
// bytes, which are hashed. The default is the deterministic encoding of the whole request.
// fingerprint must not change req. Its error fails the call: with its status if it has one, else Internal.
//
// Changing what it returns turns duplicates of earlier calls into InvalidArgument, and changes derived keys.
func WithFingerprint(fingerprint func(ctx context.Context, req proto.Message) ([]byte, error)) Option {
	return option(func(c *config) error {
		if fingerprint == nil {
			return errors.New("WithFingerprint needs a function")
		}
		c.fingerprint = fingerprint
		return nil
	})
}

// WithRerunOn adds to the codes with which a handler's error releases its key, so that the next duplicate runs the
// handler again. Without it, an Internal from a database that was briefly away is replayed until its record expires.
// Use it only if every effect of the handlers is a keyed call or commits with [FinishWith]. A plain Go error is Unknown.
//
// A panic, [policy.Permanent], and an error after a write that a rerun would repeat are still kept. Clients retry the
// code by themselves only if it is in their budget's RetryOn.
func WithRerunOn(list ...codes.Code) Option {
	return option(func(c *config) error {
		for _, code := range list {
			if code == codes.OK || code > codes.Unauthenticated {
				return fmt.Errorf("WithRerunOn needs the codes of errors, not %v", code)
			}
		}
		c.rerunOn = append(c.rerunOn, list...)
		return nil
	})
}

// WithDetach sets how long a handler may run whatever its caller does. Its context ends at the later
// of limit and the caller's deadline, or with no deadline, of limit and the caller's leaving.
// The default is 30 s.
//
// Zero leaves the handler its caller's context. An attempt that times out then cuts the handler off,
// perhaps after its effect, and the retry runs it again.
//
// The handler runs on the call's goroutine, so GracefulStop waits for it. The reserve of interceptor.NewServer
// applies only where the caller's deadline is the later limit. Otherwise the handler's own retries can outlast its
// caller, and the caller's waiting retry may then run it again, with one attempt for each of its calls.
func WithDetach(limit time.Duration) Option {
	return option(func(c *config) error {
		if limit < 0 {
			return fmt.Errorf("WithDetach needs a time that is not negative, not %v", limit)
		}
		c.detach = limit
		return nil
	})
}

// WithMaxDetached bounds the handlers that run on after their callers have left. While there are that
// many, a new key gets ResourceExhausted before its handler runs; duplicates are still answered. Handlers
// that are running by then may add to the number. The default is 1,000.
//
// A detached handler still counts against grpc.MaxConcurrentStreams, and a connection freezes when that
// is used up. Set it above this bound plus the calls that one connection has in flight.
func WithMaxDetached(handlers int) Option {
	return option(func(c *config) error {
		if handlers <= 0 {
			return fmt.Errorf("WithMaxDetached needs a positive number, not %d", handlers)
		}
		c.maxDetached = handlers
		return nil
	})
}

// WithLease sets how long a key stays locked after its server dies. It is also about how long a server
// may stall, or be cut off from the store, before its handlers lose their keys. A running handler's
// lease is renewed at each third of it. The default is 10 s, and the least 100 ms.
//
// A handler is cancelled, with the cause [ErrLeaseLost], when the store refuses a renewal or a whole lease passes
// without one. If another call has taken the key over, the first caller gets the record's answer, or Unavailable
// while there is none.
func WithLease(lease time.Duration) Option {
	return option(func(c *config) error {
		if lease < shortestLease {
			return fmt.Errorf("WithLease needs at least %v, not %v", shortestLease, lease)
		}
		c.lease = lease
		return nil
	})
}

// WithRetention sets how long a result is kept. A duplicate that comes later runs as a new call,
// so make it longer than any caller goes on resubmitting.
// The default is 24 h, and the least is the lease.
func WithRetention(retention time.Duration) Option {
	return option(func(c *config) error {
		c.retention = retention
		return nil
	})
}

// WithMaxResultSize sets the most bytes kept of an answer, its metadata included. A larger one is
// delivered, and its duplicates get FailedPrecondition. It also limits each value of [Remember]. The default is 1 MiB.
func WithMaxResultSize(bytes int) Option {
	return option(func(c *config) error {
		if bytes <= 0 {
			return fmt.Errorf("WithMaxResultSize needs a positive size, not %d", bytes)
		}
		c.maxResult = bytes
		return nil
	})
}

// WithLogger sends word of trouble to logger, at most once a second for each [Outcome], and with no
// keys or payloads. The default, and nil, is whatever slog.Default returns at the time.
func WithLogger(logger *slog.Logger) Option {
	return option(func(c *config) error {
		c.logger = logger
		return nil
	})
}

// WithObserver adds a function that is told of each [Event]. It is called concurrently, mostly on
// the call's own goroutine, so it must be quick. If it panics, that is logged and the call goes on.
func WithObserver(observe func(context.Context, Event)) Option {
	return option(func(c *config) error {
		if observe == nil {
			return errors.New("WithObserver needs a function")
		}
		c.observers = append(c.observers, observe)
		return nil
	})
}
