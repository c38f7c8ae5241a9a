package helpers

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	pb "google.golang.org/grpc/health/grpc_health_v1"
)

var (
	ErrWarming = errors.New("warming up")
	ErrLogin   = errors.New("log in again")
	ErrDown    = errors.New("down")
)

type DrainingError struct{}

func (*DrainingError) Error() string { return "draining" }

type StatusError struct{ Status int }

func (e *StatusError) Error() string { return http.StatusText(e.Status) }

func (s *Store) Ready(ctx context.Context) error {
	reply, err := s.Client.Check(ctx, nil)
	switch {
	case err != nil:
		return err
	case reply.Status == pb.HealthCheckResponse_UNKNOWN:
		return fmt.Errorf("ready: %w", ErrWarming)
	case reply.Status == pb.HealthCheckResponse_NOT_SERVING:
		return &DrainingError{}
	}
	return nil
}

func Download(req *http.Request) error {
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return ErrDown
	}
	return errorOf(resp)
}

func errorOf(resp *http.Response) error {
	switch resp.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusUnauthorized:
		return ErrLogin
	}
	return &StatusError{resp.StatusCode}
}
