// Package helpers is used by the other packages, to show that facts cross packages.
package helpers

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/cenkalti/backoff/v4"
	"google.golang.org/grpc"
	pb "google.golang.org/grpc/health/grpc_health_v1"
)

type Store struct{ Client pb.HealthClient }

func (s *Store) Ping(ctx context.Context) error {
	if _, err := s.Client.Check(ctx, nil); err != nil {
		return fmt.Errorf("ping: %w", err)
	}
	return nil
}

func (s *Store) Alive(ctx context.Context) bool { return s.Ping(ctx) == nil }

func (s *Store) Once(ctx context.Context) (again bool, err error) {
	if err := s.Ping(ctx); err != nil {
		return true, err
	}
	return false, nil
}

// Save reports the failure of write, and only logs that of its remote call.
func (s *Store) Save(ctx context.Context, write error) error {
	if err := s.Ping(ctx); err != nil {
		log.Print(err)
	}
	return write
}

func (s *Store) PingAlone() error { return s.Ping(Fresh()) }

func (s *Store) Audit() {
	s.Ping(context.Background()) //retryvet:ignore the audit log is no part of any request
}

// A Pinger is always a Store, as far as this package shows.
type Pinger interface{ Ping(context.Context) error }

func NewPinger() Pinger { return new(Store) }

// A Source may be a Store or a file.
type Source interface{ Ping(context.Context) error }

type file struct{}

func (file) Ping(context.Context) error { return nil }

var Sources = []Source{new(Store), file{}}

func Fresh() context.Context { return context.WithValue(context.Background(), "key", 1) }

func NewGet(url string) (*http.Request, error) { return http.NewRequest("GET", url, nil) }

func Send(req *http.Request) error {
	_, err := http.DefaultClient.Do(req)
	return err
}

func WithBackoff(fn func() error) error { return backoff.Retry(fn, backoff.NewExponentialBackOff()) }

func Logging() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		return next(ctx, req)
	}
}

var Installed grpc.UnaryServerInterceptor

func Delegating(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	return Installed(ctx, req, info, next)
}

func Spawn(fn func()) {
	go func() {
		defer log.Print("done")
		fn()
	}()
}
