package outside

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A scene sets up some processes, and returns what happens five times a second.
type scene func(*testing.T, *scraper) func(ctx context.Context, tick int)

// record plays a scene for 20 minutes on the virtual clock.
func record(t *testing.T, set scene) *scraper {
	t.Helper()
	const tick = 200 * time.Millisecond
	s := new(scraper)
	synctest.Test(t, func(t *testing.T) {
		act := set(t, s)
		var acts sync.WaitGroup
		defer acts.Wait()
		for i := range int(20 * time.Minute / tick) {
			if i%int(scrapeInterval/tick) == 0 {
				s.scrape(t)
			}
			acts.Go(func() { act(t.Context(), i) })
			time.Sleep(tick)
		}
	})
	return s
}

type call func(context.Context, testsvc.TestServiceClient) error

// ledger has some clients take turns to call a server, on which every nth request meets the fault.
func ledger(clients int, b policy.Budget, do call, fault retrytest.Fault, nth int) scene {
	return func(t *testing.T, s *scraper) func(context.Context, int) {
		var faults retrytest.Injector
		server := rig.Serve(t, new(rig.Service), s.process(t, "ledger").server().ServerOptions(faults.ServerOptions()...)...)
		for _, method := range []string{rig.Get, rig.Charge} {
			faults.Script(method, slices.Repeat(append([]retrytest.Fault{fault}, make([]retrytest.Fault, nth-1)...), 20_000/nth)...)
		}
		var all []testsvc.TestServiceClient
		for range clients {
			all = append(all, server.Client(t, s.process(t, "shop").client(b).DialOptions()...))
		}
		return func(ctx context.Context, tick int) { _ = do(ctx, all[tick%clients]) } // The metrics have the result.
	}
}

// topOfAChain scrapes only the first client, which never retries, since the hop beneath it says stop.
func topOfAChain(t *testing.T, s *scraper) func(context.Context, int) {
	dead := rig.Serve(t, new(rig.Service))
	dead.Stop()
	next := dead.Client(t, wiring.NewClient(t, policy.WebRequest()).DialOptions()...)
	orders := rig.Serve(t, &rig.Service{OnGet: rig.OnGet(func(ctx context.Context) error { return get(ctx, next) })}, wiring.NewServer(t).ServerOptions()...)
	client := orders.Client(t, s.process(t, "shop").client(budgetFor("orders", "")).DialOptions()...)
	return func(ctx context.Context, _ int) { assert.Error(t, get(ctx, client)) }
}

// misconfigured has a proxy that sends each request twice and lacks NewServer, and a policy file with an error.
func misconfigured(t *testing.T, s *scraper) func(context.Context, int) {
	server := rig.Serve(t, new(rig.Service), s.process(t, "ledger").server().ServerOptions()...)
	plain, shop := server.Client(t), s.process(t, "shop")
	audit := rig.Serve(t, new(rig.Service)).Client(t, shop.client(budgetFor("audit", policy.Unsafe)).DialOptions()...)
	proxy := rig.Serve(t, &rig.Service{OnGet: rig.OnGet(func(ctx context.Context) error {
		return errors.Join(get(ctx, plain), get(ctx, plain), charge(ctx, audit))
	})})
	client := proxy.Client(t, shop.client(budgetFor("ledger", "")).DialOptions(grpc.WithDisableRetry())...)
	reloaded, err := otelretry.NewReloadObserver("ledger", shop.meters)
	require.NoError(t, err)
	reloaded(errors.New("line 3 is wrong"))
	return func(ctx context.Context, _ int) { assert.NoError(t, get(ctx, client)) }
}

// watching has clients open streams that stay open, and others that end.
func watching(t *testing.T, s *scraper) func(context.Context, int) {
	server := rig.Serve(t, new(rig.Service), s.process(t, "ledger").server().ServerOptions()...)
	client := server.Client(t, s.process(t, "shop").client(budgetFor("ledger", "")).DialOptions()...)
	return func(ctx context.Context, tick int) {
		if tick%25 != 0 {
			return
		}
		stream, err := client.Chat(ctx)
		require.NoError(t, err)
		if tick%2 == 0 {
			require.NoError(t, stream.CloseSend())
			_, err = stream.Recv()
			assert.ErrorIs(t, err, io.EOF)
		}
	}
}

var unavailable = retrytest.Fail(codes.Unavailable)

func TestAlerts(t *testing.T) {
	keyed, unsafe, off := budgetFor("ledger", policy.Keyed), budgetFor("ledger", policy.Unsafe), budgetFor("ledger", "")
	off.RetriesOff = true
	const failing, low = "DependencyIsFailing", "RetryAllowanceIsLow"
	tested := make(map[string]bool)
	for name, c := range map[string]struct {
		scene scene
		fire  []string
	}{
		"dead, for one client":      {ledger(1, keyed, get, unavailable, 1), []string{failing, low}},
		"dead, for a fleet":         {ledger(100, keyed, get, unavailable, 1), []string{failing}},
		"dead, through a chain":     {topOfAChain, []string{failing}},
		"dead, on Unsafe writes":    {ledger(1, unsafe, charge, unavailable, 1), []string{failing}},
		"dead, with retries off":    {ledger(1, off, get, unavailable, 1), []string{failing}},
		"stalled":                   {ledger(100, keyed, get, retrytest.Hang(), 1), []string{failing, "ServerIsRefusingRetries", "RetriesAreAddingLoad"}},
		"1% errors":                 {ledger(1, keyed, get, unavailable, 100), nil},
		"1% errors, Unsafe writes":  {ledger(1, unsafe, charge, unavailable, 100), nil},
		"NotFound":                  {ledger(1, keyed, get, retrytest.Fail(codes.NotFound), 1), nil},
		"streams that stay open":    {watching, nil},
		"errors that retries hide":  {ledger(1, keyed, get, unavailable, 4), []string{"RetriesAreAddingLoad"}},
		"one lost reply to a write": {ledger(1, keyed, charge, retrytest.LoseReply(), 20_000), []string{"RetriesMayRepeatWrites"}},
		"misconfigured":             {misconfigured, []string{"RequestsAreAmplified", "SecondRetryLayer", "RetryPolicyIsStale"}},
	} {
		everFired := query{Expr: `group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[20m]))`}
		for _, alert := range c.fire {
			tested[alert] = true
			everFired.Samples = append(everFired.Samples, sample{fmt.Sprintf("{alertname=%q}", alert), 1})
		}
		t.Run(name, func(t *testing.T) { record(t, c.scene).check(t, everFired) })
	}

	runbook := readFile(t, "../../docs/incidents.md")
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, "../../monitoring/alerts.yml"), -1)
	assert.Len(t, alerts, len(tested), "each alert has a case in which it fires")
	for alert := range tested {
		assert.Contains(t, runbook, "`"+alert+"`")
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestEveryQueryOfTheDashboardFindsData(t *testing.T) {
	text := readFile(t, "../../monitoring/dashboard.json")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(text), &dashboard))
	var queries []query
	for _, panel := range dashboard.Panels {
		require.Len(t, panel.Targets, 1)
		queries = append(queries, holds(strings.NewReplacer("$__rate_interval", "2m", "$dependency", ".*").Replace(panel.Targets[0].Expr)))
	}
	require.NotEmpty(t, queries)

	s := record(t, func(t *testing.T, s *scraper) func(context.Context, int) {
		b := budgetFor("ledger", policy.Keyed)
		acts := []func(context.Context, int){
			misconfigured(t, s), ledger(1, b, charge, unavailable, 1)(t, s), ledger(1, b, get, retrytest.PushBack(-1), 1)(t, s), watching(t, s),
		}
		return func(ctx context.Context, tick int) { acts[tick%len(acts)](ctx, tick) }
	})
	s.check(t, queries...)

	// A wrong label in a "by" or a legend would still find data.
	names := regexp.MustCompile(`retrybudget_\w+`)
	exported := names.FindAllString(strings.Join(slices.Collect(maps.Keys(s.series)), " "), -1)
	assert.Subset(t, slices.Compact(slices.Sorted(slices.Values(exported))), names.FindAllString(text+readFile(t, "../../monitoring/alerts.yml"), -1))
}
