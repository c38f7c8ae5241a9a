package main

import (
	"context"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/proto/shop"
)

// checkout is the service that makes several writes for one request.
type checkout struct {
	shop.UnimplementedCheckoutServiceServer
	catalog  shop.CatalogServiceClient
	payments shop.PaymentServiceClient
	shipping shop.ShippingServiceClient
}

// PlaceOrder runs again from the top after a crash or a passing error. Each write gets a key that is derived from the
// order's key and the write's own request. So a rerun collects the stored replies of the steps that are done, and goes on.
func (c checkout) PlaceOrder(ctx context.Context, order *shop.PlaceOrderRequest) (*shop.PlaceOrderResponse, error) {
	// A new price would give the charge a new key, so every run must see the price that the first one saw.
	price, err := idempotency.Remember(ctx, "price", func(ctx context.Context) (*shop.GetPriceResponse, error) {
		return c.catalog.GetPrice(ctx, &shop.GetPriceRequest{Item: order.Item})
	})
	if status.Code(err) == codes.NotFound {
		return &shop.PlaceOrderResponse{Refusal: "We do not sell that item."}, nil
	} else if err != nil {
		return nil, unfinished(err)
	}

	slog.InfoContext(ctx, "charging", "order", order.OrderId, "cents", price.Cents)
	charge, err := c.payments.Charge(ctx, &shop.ChargeRequest{OrderId: order.OrderId, Cents: price.Cents})
	if refused(err) {
		return &shop.PlaceOrderResponse{Refusal: "Your payment was declined."}, nil
	} else if err != nil {
		return nil, unfinished(err)
	}

	// We undo the charge if shipping refuses. So remember that, or a rerun might ask again and ship a refunded order.
	shipment, err := idempotency.Remember(ctx, "shipment", func(ctx context.Context) (*shop.ShipResponse, error) {
		reply, err := c.shipping.Ship(ctx, &shop.ShipRequest{OrderId: order.OrderId, Item: order.Item, Address: order.Address})
		if refused(err) {
			return &shop.ShipResponse{}, nil // Errors are not remembered, so an empty reply stands for the refusal.
		}
		return reply, err
	})
	if err != nil {
		return nil, unfinished(err) // The parcel may be on its way, so do not refund.
	}
	if shipment.ShipmentId == "" {
		if _, err := c.payments.Refund(ctx, &shop.RefundRequest{OrderId: order.OrderId, Cents: price.Cents}); err != nil {
			if refused(err) {
				slog.ErrorContext(ctx, "refund this order by hand", "order", order.OrderId, "error", err)
			}
			return nil, unfinished(err)
		}
		return &shop.PlaceOrderResponse{Refusal: "We cannot ship to that address, and have refunded you."}, nil
	}
	return &shop.PlaceOrderResponse{Cents: price.Cents, ChargeId: charge.ChargeId, ShipmentId: shipment.ShipmentId}, nil
}

// refused reports whether a step's handler has said no for good. Its server stores that answer, so a rerun cannot
// change it. These are all the codes that our servers store; retries.go has them run a handler again after the others.
func refused(err error) bool {
	switch status.Code(err) {
	case codes.FailedPrecondition, codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.OutOfRange:
		return true
	default:
		return false
	}
}

// unfinished lets the order run again, whatever a step's error was. One that was stored would leave it half done for a day.
func unfinished(err error) error {
	return status.Errorf(codes.Unavailable, "the order is not finished: %v", err)
}
