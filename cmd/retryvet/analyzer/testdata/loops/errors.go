package loops

import (
	"context"
	"errors"
	"net/http"

	"example.com/shop/helpers"
	"example.com/shop/helpers/apierrors"
)

func ready(s *helpers.Store) error { return s.Ready(ctx) }

func helpersOwnSentinel(s *helpers.Store, r *http.Request) {
	for errors.Is(s.Ready(ctx), helpers.ErrWarming) {
	}
	for errors.Is(ready(s), helpers.ErrWarming) {
	}
	for helpers.Download(r) == helpers.ErrLogin {
	}

	for helpers.Download(r) == helpers.ErrDown { // want `loop:`
	}
	for errors.Is(s.Ready(ctx), context.DeadlineExceeded) { // want `loop:`
	}
}

func helpersOwnType(s *helpers.Store, r *http.Request) {
	var draining *helpers.DrainingError
	for errors.As(s.Ready(ctx), &draining) {
	}
	for {
		if _, ok := s.Ready(ctx).(*helpers.DrainingError); !ok {
			break
		}
	}
	for {
		if _, ok := errors.AsType[*helpers.DrainingError](s.Ready(ctx)); !ok {
			break
		}
	}
	var refused *helpers.StatusError
	for errors.As(helpers.Download(r), &refused) && refused.Status == http.StatusNotFound {
	}

	for errors.As(helpers.Download(r), &refused) && refused.Status == http.StatusTooManyRequests { // want `loop:`
	}
}

func methodNamedLikeAsType(e apierrors.Error) {
	for ping() != nil && e.AsType() { // want `loop:`
	}
}
