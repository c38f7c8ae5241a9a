package main

import (
	"context"
	"errors"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// An order is a message from the queue. Its id is the same on every delivery.
type order struct {
	id    string
	cents int64
}

// A consumer pays for orders. Its client is built on its retrier, so the two share one allowance.
type consumer struct {
	retrier *policy.Retrier
	bank    testsvc.TestServiceClient
}

// handle returns what to tell the queue.
func (c consumer) handle(ctx context.Context, o order) string {
	err := c.retrier.Do(ctx, func(ctx context.Context) error {
		_, err := c.bank.Charge(ctx, &testsvc.ChargeRequest{AmountCents: o.cents})
		return err
	}, policy.WithKey("orders", o.id))

	_, gaveUp := errors.AsType[*policy.Error](err)
	switch {
	case err == nil:
		return "acknowledge"
	case gaveUp || ctx.Err() != nil:
		return "redeliver"
	default:
		return "dead-letter"
	}
}
