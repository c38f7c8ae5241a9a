package shop

import (
	"context"
	"net/http"
)

func loopAroundDo(ctx context.Context) {
	for retrier.Do(ctx, get) != nil {
	}
}

func loopInsideDo(ctx context.Context) error {
	return retrier.Do(ctx, func(ctx context.Context) error {
		for get(ctx) != nil {
		}
		return nil
	})
}

func doWithFreshContext(http.ResponseWriter, *http.Request) {
	retrier.Do(context.Background(), get)
}
