package main

import (
	"context"
	"crypto/rand"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/proto/shop"
)

var basePrices = map[string]int64{"kettle": 2000, "teapot": 3000}

// catalog moves its prices on every read, which is the worst case for a checkout that runs twice.
type catalog struct {
	shop.UnimplementedCatalogServiceServer
	reads atomic.Int64
}

func (c *catalog) GetPrice(_ context.Context, req *shop.GetPriceRequest) (*shop.GetPriceResponse, error) {
	base, ok := basePrices[req.Item]
	if !ok {
		return nil, status.Error(codes.NotFound, "the item is not for sale")
	}
	return &shop.GetPriceResponse{Cents: base + c.reads.Add(1)%1000}, nil
}

// payments makes one write for each request. Its random ids need no Remember, since an id is seen only if its
// entry commits, and then the handler does not run again.
type payments struct {
	shop.UnimplementedPaymentServiceServer
	ledger ledger
}

func (p payments) Charge(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	reply := &shop.ChargeResponse{ChargeId: "ch_" + rand.Text()}
	return reply, p.ledger.write(ctx, entry{id: reply.ChargeId, kind: charged, order: req.OrderId, cents: req.Cents}, reply)
}

func (p payments) Refund(ctx context.Context, req *shop.RefundRequest) (*shop.RefundResponse, error) {
	reply := &shop.RefundResponse{RefundId: "re_" + rand.Text()}
	return reply, p.ledger.write(ctx, entry{id: reply.RefundId, kind: refunded, order: req.OrderId, cents: req.Cents}, reply)
}

// shipping delivers anywhere but to Atlantis, so that you can see an order fail after its charge.
type shipping struct {
	shop.UnimplementedShippingServiceServer
	ledger ledger
}

func (s shipping) Ship(ctx context.Context, req *shop.ShipRequest) (*shop.ShipResponse, error) {
	if strings.Contains(strings.ToLower(req.Address), "atlantis") {
		return nil, status.Error(codes.FailedPrecondition, "no carrier serves the address")
	}
	reply := &shop.ShipResponse{ShipmentId: "sh_" + rand.Text()}
	parcel := entry{id: reply.ShipmentId, kind: shipped, order: req.OrderId, label: req.Item + " to " + req.Address}
	return reply, s.ledger.write(ctx, parcel, reply)
}
