//go:build unix

package checkout_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

func TestEachOf2000OrdersIsChargedAndShippedOnce(t *testing.T) {
	underrace.Skip(t) // The program that it runs is built without the detector anyway.
	s := startShop(t, build(t))
	orders := orderThroughFaults(t, s, []share{
		{fault{kill, checkout}, 10}, {fault{freeze, checkout}, 5},
		{fault{kill, payments}, 6}, {fault{freeze, payments}, 2},
		{fault{kill, shipping}, 6}, {fault{freeze, shipping}, 2},
		{fault{kill, catalog}, 3}, {fault{freeze, catalog}, 1},
		{fault{kill, front}, 4}, {fault{freeze, front}, 1},
	})
	require.Len(t, orders, 2000)
	entries := ledger(t, s.database)
	assert.Empty(t, audit(orders, entries))
	assert.Len(t, entries, len(orders))

	// A clean audit means little unless the faults caught orders half done, while the price moved.
	assert.Positive(t, s.reruns(t), "orders whose handler ran again")
	assert.Positive(t, strings.Count(s.logged(t, checkout), "lease_lost"), "handlers that froze for longer than their lease")
	prices := map[int64]bool{}
	for _, e := range entries {
		prices[e[0].Cents] = true
	}
	assert.Greater(t, len(prices), 50, "different prices")
}

func TestWithoutRememberSomeOrdersAreChargedTwice(t *testing.T) {
	underrace.Skip(t) // The program that it runs is built without the detector anyway.
	s := startShop(t, buildWithoutRemember(t))
	orders := orderThroughFaults(t, s, []share{{fault{kill, checkout}, 8}, {fault{freeze, checkout}, 2}})
	found := audit(orders, ledger(t, s.database))
	t.Logf("%d orders were charged more than once", found[chargedAgain].orders)
	assert.Positive(t, found[chargedAgain].orders)
	delete(found, chargedAgain)
	assert.Empty(t, found, "nothing else depends on the remembered price")
}

func TestOneProcessOnPostgresKeepsItsOrdersThroughARestart(t *testing.T) {
	underrace.Skip(t) // The program that it runs is built without the detector anyway.
	database := testdb.StartPostgres(t).Schema(t)
	all := startReplica(t, build(t), "-database", database)
	buyers, delivered, refused := newCustomers(t, all), newOrder(address), newOrder("Atlantis")
	ctx := t.Context()

	buyers.doubleClick(ctx, delivered)
	buyers.doubleClick(ctx, refused)
	require.NoError(t, all.kill())
	require.NoError(t, all.start())
	delivered.answers[2], refused.answers[2] = buyers.insist(ctx, delivered, 0), buyers.insist(ctx, refused, 0)

	entries := ledger(t, database)
	assert.Empty(t, audit([]*order{delivered}, entries))
	for _, answer := range refused.answers {
		assert.Contains(t, answer.body, "refunded you")
	}
	money := entries[refused.token]
	require.Len(t, money, 2)
	assert.Equal(t, []string{"charge", "refund"}, []string{money[0].Kind, money[1].Kind})
	assert.Equal(t, money[0].Cents, money[1].Cents)
}

type problem string

const (
	unconfirmed    problem = "not confirmed"
	answersDiffer  problem = "the answers differ"
	chargedAgain   problem = "charged more than once"
	wrongEntries   problem = "not one charge and one shipment"
	wrongStatement problem = "the page differs from the ledger"
)

// A finding counts the orders that have one problem, and describes the last of them.
type finding struct {
	orders int
	last   string
}

// audit compares what each customer was told with what the ledger holds.
func audit(orders []*order, ledger map[string][]entry) map[problem]finding {
	found := map[problem]finding{}
	for _, o := range orders {
		entries := ledger[o.token]
		if p, ok := problemOf(o, entries); ok {
			found[p] = finding{found[p].orders + 1, fmt.Sprintf("%+v %+v", *o, entries)}
		}
	}
	return found
}

func problemOf(o *order, entries []entry) (problem, bool) {
	var kinds []string
	for _, e := range entries {
		kinds = append(kinds, e.Kind)
	}
	switch answer := o.answers[0]; {
	case answer.status != http.StatusOK:
		return unconfirmed, true
	case o.answers[1] != answer, o.answers[2] != answer:
		return answersDiffer, true
	case len(kinds) > 1 && kinds[1] == "charge":
		return chargedAgain, true
	case !slices.Equal(kinds, []string{"charge", "shipment"}), entries[1].Label != "kettle to "+o.address:
		return wrongEntries, true
	}
	charge, shipment := entries[0], entries[1]
	statement := fmt.Sprintf("You paid $%d.%02d. Your payment is %s, and your parcel is %s.", charge.Cents/100, charge.Cents%100, charge.ID, shipment.ID)
	return wrongStatement, !strings.Contains(o.answers[0].body, statement)
}
