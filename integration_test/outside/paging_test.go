package outside

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/policy"
)

// These tests show who is paged when a service fails beneath others.

func healthy(context.Context, request) error { return nil }

// calls fails as soon as one of the services does.
func calls(services ...string) handler {
	return func(ctx context.Context, r request) error {
		for _, service := range services {
			if err := r.call(ctx, service); err != nil {
				return err
			}
		}
		return nil
	}
}

// failsWith calls a service, and has its own code for any error.
func failsWith(code codes.Code, service string) handler {
	return func(ctx context.Context, r request) error {
		if r.call(ctx, service) != nil {
			return status.Error(code, service+" failed")
		}
		return nil
	}
}

// failing fails so many of each ten requests during the outage, with an error that forbids a retry. So as many calls fail.
func failing(tenths int) handler {
	return func(_ context.Context, r request) error {
		if r.outage && r.number%10 < tenths {
			return policy.Permanent(errBroken)
		}
		return nil
	}
}

func erring(_ context.Context, r request) error {
	if r.outage {
		return errBroken
	}
	return nil
}

func hanging(ctx context.Context, r request) error {
	if r.outage {
		<-ctx.Done()
	}
	return ctx.Err()
}

// then runs all the handlers, and returns the first error.
func then(handlers ...handler) handler {
	return func(ctx context.Context, r request) (first error) {
		for _, h := range handlers {
			if err := h(ctx, r); first == nil {
				first = err
			}
		}
		return first
	}
}

// chain is web → gateway → orders → payments → ledger, with some of the handlers replaced or added.
func chain(y system, changes map[string]handler) system {
	y.services = map[string]handler{
		"web": calls("gateway"), "gateway": calls("orders"), "orders": calls("payments"), "payments": calls("ledger"), "ledger": healthy,
	}
	maps.Copy(y.services, changes)
	y.users = append(y.users, "web")
	return y
}

// faults are the ways in which the bottom of a chain fails.
var faults = map[string]func(system) system{
	"dead":   func(y system) system { y.dead = "ledger"; return chain(y, nil) },
	"erring": func(y system) system { return chain(y, map[string]handler{"ledger": erring}) },
	"hung":   func(y system) system { return chain(y, map[string]handler{"ledger": hanging}) },
}

func everyHop(string) bool { return true }

// nested gives each hop less time than the one above it.
func nested(service string) policy.Budget {
	seconds := map[string]int{"web": 9, "gateway": 7, "orders": 5, "payments": 3, "ledger": 1}[service]
	return policy.Within(time.Duration(seconds) * time.Second)
}

func TestTheLowestServiceThatFailsGetsTheOnlyPage(t *testing.T) {
	for fault, breaking := range faults {
		for hops, overHTTP := range map[string]func(string) bool{"gRPC": nil, "HTTP": everyHop} {
			for budgets, budget := range map[string]func(string) policy.Budget{"equal": nil, "nested": nested} {
				for mode, observe := range map[string]bool{"enforcing": false, "observing": true} {
					t.Run(fmt.Sprintf("%s, %s, %s budgets, %s", fault, hops, budgets, mode), func(t *testing.T) {
						// The recording goes on after the recovery, when the upper services must not page either.
						breaking(system{http: overHTTP, budget: budget, observe: observe, recovers: 10 * time.Minute}).
							play(t, 17*time.Minute).check(t, pagedOnly("ledger"), query{Expr: `ALERTS{severity="page"}`})
					})
				}
			}
		}
	}
}

func TestThePageNamesTheCallersAndTheRunbook(t *testing.T) {
	for fault, breaking := range faults {
		t.Run(fault, func(t *testing.T) {
			y := breaking(system{replicas: 3, users: []string{"reports"}})
			y.services["reports"] = calls("ledger")
			y.play(t, 9*time.Minute).check(t, pagedOnly("ledger"), pageReads("ledger", "payments, reports"))
		})
	}
}

func TestARecordedLinkStandsInForAJobsName(t *testing.T) {
	s := faults["hung"](system{http: everyHop, job: func(service string) string { return "app-" + service }}).play(t, 9*time.Minute)
	for _, service := range []string{"gateway", "orders", "payments", "ledger"} {
		s.series[fmt.Sprintf(`retrybudget:link{job="app-%s", retrybudget_dependency=%[1]q}`, service)] = slices.Repeat([]string{"1"}, s.scrapes)
	}
	s.check(t, pagedOnly("ledger"), pageReads("ledger", "app-payments"))
}

func TestPagesInOtherSystems(t *testing.T) {
	type handlers = map[string]handler
	dead, hung := faults["dead"], faults["hung"]
	within := func(string) policy.Budget { return policy.Within(5 * time.Second) }
	// pausing holds back most calls at the first hop that has metrics. The users above it do not pause.
	pausing := func(service string) policy.Budget {
		b := policy.WebRequest()
		if service != "web" {
			b.MaxPause = 300 * time.Millisecond
		}
		return b
	}
	otherName := func(service string) string { return "app-" + service }
	optionalCache := func(ctx context.Context, r request) error {
		_ = r.call(policy.Optional(ctx), "cache") // The handler can do without it.
		return nil
	}
	ignoredCache := func(ctx context.Context, r request) error {
		_ = r.call(ctx, "cache") // Nothing tells the library that the handler can do without it.
		return nil
	}
	// sideBySide cancels a slow search when the payment fails, as an errgroup would.
	sideBySide := func(ctx context.Context, r request) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		searched := make(chan error)
		go func() { searched <- r.call(ctx, "search") }()
		err := r.call(ctx, "payments")
		if err != nil {
			cancel()
		}
		return cmp.Or(err, <-searched)
	}
	slow := func(context.Context, request) error { time.Sleep(time.Second); return nil }
	// backUp sends each request round again during the outage, until its deadline.
	backUp := func(ctx context.Context, r request) error {
		if !r.outage {
			return nil
		}
		time.Sleep(900 * time.Millisecond)
		return r.call(ctx, "orders")
	}
	// flickering fails for a minute in every five, which is too short for a page of its own.
	flickering := func(ctx context.Context, r request) error {
		if (r.at-outageBegins)%(5*time.Minute) < time.Minute {
			return erring(ctx, r)
		}
		return nil
	}

	for name, c := range map[string]struct {
		system system
		pages  []string
	}{
		"nothing fails":                    {chain(system{}, nil), nil},
		"a burst of failures":              {dead(system{recovers: outageBegins + 30*time.Second}), nil},
		"a short hang, over HTTP":          {hung(system{http: everyHop, observe: true, recovers: outageBegins + 30*time.Second}), nil},
		"a hang, over both kinds of hop":   {hung(system{http: func(s string) bool { return s == "orders" || s == "ledger" }}), []string{"ledger"}},
		"a hang, with impatient users":     {hung(system{budget: within, patience: 2 * time.Second}), []string{"ledger"}},
		"the same, over HTTP below":        {hung(system{budget: within, patience: 2 * time.Second, http: func(s string) bool { return s != "web" }}), []string{"ledger"}},
		"callers that pause":               {dead(system{budget: pausing}), []string{"ledger"}},
		"callers that pause for a hang":    {hung(system{budget: pausing}), []string{"ledger"}},
		"jobs in a namespace":              {hung(system{job: func(s string) string { return "prod/" + s }, http: everyHop}), []string{"ledger"}},
		"other job names, own methods":     {hung(system{job: otherName, ownMethods: true}), []string{"ledger"}},
		"the same, dead and observing":     {dead(system{job: otherName, ownMethods: true, observe: true}), []string{"ledger"}},
		"other job names, one method":      {dead(system{job: otherName}), []string{"gateway", "orders", "payments", "ledger"}},
		"the bottom exports no metrics":    {faults["erring"](system{silent: "ledger"}), []string{"ledger"}},
		"its caller exports no metrics":    {dead(system{silent: "payments"}), []string{"payments"}},
		"the middle is dead":               {chain(system{dead: "orders"}, nil), []string{"orders"}},
		"the middle hangs, and then calls": {chain(system{}, handlers{"orders": then(hanging, calls("payments"))}), []string{"orders"}},
		"the same, observing HTTP":         {chain(system{http: everyHop, observe: true}, handlers{"orders": then(hanging, calls("payments"))}), []string{"orders"}},
		"a sibling call is canceled":       {chain(system{dead: "ledger"}, handlers{"orders": sideBySide, "search": slow}), []string{"ledger"}},
		"two unrelated failures": {
			chain(system{dead: "ledger", users: []string{"reports"}}, handlers{"reports": calls("search"), "search": calls("index"), "index": hanging}),
			[]string{"ledger", "index"},
		},
		"two failures beneath one service": {
			chain(system{dead: "ledger"}, handlers{"orders": then(calls("payments"), calls("search")), "search": erring}), []string{"ledger", "search"},
		},
		"the middle fails, and a minor dependency a little": {
			chain(system{}, handlers{"orders": then(ignoredCache, failing(3)), "cache": failing(1)}), []string{"orders", "cache"},
		},
		"the middle fails, and an optional dependency is dead": {
			chain(system{dead: "cache"}, handlers{"orders": then(optionalCache, erring), "cache": healthy}), []string{"orders", "cache"},
		},
		"the middle fails, and asks a minor dependency often": {
			chain(system{observe: true}, handlers{"orders": then(ignoredCache, ignoredCache, ignoredCache, failing(3)), "cache": failing(1)}),
			[]string{"orders", "cache"},
		},
		"the middle fails a little, and the bottom in bursts": {
			chain(system{observe: true}, handlers{"payments": then(calls("ledger"), failing(1)), "ledger": flickering}), []string{"payments"},
		},
		"the middle fails, and an unmarked cache is dead": {
			chain(system{dead: "cache", observe: true}, handlers{"orders": then(ignoredCache, erring), "cache": healthy}), []string{"cache"},
		},
		"a service hides a failure as Internal": {
			chain(system{dead: "ledger"}, handlers{"payments": failsWith(codes.Internal, "ledger"), "orders": failsWith(codes.Unavailable, "payments")}),
			[]string{"orders", "ledger"},
		},
		"a cycle": {chain(system{observe: true}, handlers{"payments": backUp}), []string{"gateway", "orders", "payments"}},
	} {
		t.Run(name, func(t *testing.T) { c.system.play(t, 15*time.Minute).check(t, pagedOnly(c.pages...)) })
	}
}
