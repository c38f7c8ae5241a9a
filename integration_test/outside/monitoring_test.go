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
	"go.yaml.in/yaml/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A scene sets up some processes, and returns what happens at each tick.
type scene func(*testing.T, *scraper) func(ctx context.Context, tick int)

// record plays a scene for 20 minutes on the virtual clock, with five ticks a second.
func record(t *testing.T, set scene) *scraper {
	t.Helper()
	return recordFor(t, 20*time.Minute, 200*time.Millisecond, set)
}

func recordFor(t *testing.T, length, tick time.Duration, set scene) *scraper {
	t.Helper()
	s := new(scraper)
	synctest.Test(t, func(t *testing.T) {
		act := set(t, s)
		var acts sync.WaitGroup
		defer acts.Wait()
		for i := range int(length / tick) {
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

// deadWithoutNewServer has a server that never says that retries are failing. Only its client's allowance ends them.
func deadWithoutNewServer(t *testing.T, s *scraper) func(context.Context, int) {
	var faults retrytest.Injector
	faults.Always(rig.Get, unavailable)
	client := rig.Serve(t, new(rig.Service), faults.ServerOptions()...).Client(t, s.process(t, "shop").client(budgetFor("ledger", "")).DialOptions()...)
	return func(ctx context.Context, _ int) { assert.Error(t, get(ctx, client)) }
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

// stalledForStrangers has a stalled server whose callers export no metrics.
func stalledForStrangers(t *testing.T, s *scraper) func(context.Context, int) {
	act := ledger(100, budgetFor("ledger", policy.Keyed), get, retrytest.Hang(), 1)(t, s)
	for _, p := range s.processes {
		p.unscraped.Store(p.job != "ledger")
	}
	return act
}

// stalledWithBursts adds a caller whose calls fail for half a minute in every five, which is too short for a page.
func stalledWithBursts(t *testing.T, s *scraper) func(context.Context, int) {
	strangers, rare := stalledForStrangers(t, s), ledger(1, budgetFor("ledger", policy.Unsafe), charge, unavailable, 1)(t, s)
	return func(ctx context.Context, tick int) {
		// A burst spans a scrape, or the first would only begin its series and show no rate.
		if phase := tick % 1500; phase >= 225 && phase < 375 {
			rare(ctx, tick)
		}
		strangers(ctx, tick)
	}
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

// switchedOff has a client whose retries are off for so many ticks.
func switchedOff(ticks int) scene {
	return func(t *testing.T, s *scraper) func(context.Context, int) {
		b := budgetFor("ledger", "")
		b.RetriesOff = true
		client := s.process(t, "shop").client(b)
		return func(_ context.Context, tick int) {
			if tick == ticks {
				assert.NoError(t, client.Update(budgetFor("ledger", "")))
			}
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
		"dead, for one client":      {ledger(1, keyed, get, unavailable, 1), []string{failing}},
		"dead, without NewServer":   {deadWithoutNewServer, []string{failing, low}},
		"dead, for a fleet":         {ledger(100, keyed, get, unavailable, 1), []string{failing}},
		"dead, through a chain":     {topOfAChain, []string{failing}},
		"dead, on Unsafe writes":    {ledger(1, unsafe, charge, unavailable, 1), []string{failing}},
		"dead, with retries off":    {ledger(1, off, get, unavailable, 1), []string{failing}},
		"stalled":                   {ledger(100, keyed, get, retrytest.Hang(), 1), []string{failing, "RetriesAreAddingLoad"}},
		"stalled, for strangers":    {stalledForStrangers, []string{"ServerIsRefusingRetries"}},
		"stalled, with bursts":      {stalledWithBursts, []string{"ServerIsRefusingRetries"}},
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

	const leftOff = "RetriesAreLeftOff"
	tested[leftOff] = true
	t.Run("retries are turned off", func(t *testing.T) {
		for minutes, want := range map[int][]sample{55: nil, 65: {{`{job="shop", retrybudget_dependency="ledger", severity="ticket"}`, 1}}} {
			recordFor(t, 70*time.Minute, scrapeInterval, switchedOff(2*minutes)).check(t,
				query{Expr: `group by (job, retrybudget_dependency, severity) (max_over_time(ALERTS{alertname="` + leftOff + `", alertstate="firing"}[2h]))`, Samples: want},
				query{Expr: "ALERTS"}, // It ends when retries are back on.
			)
		}
	})

	runbook := readFile(t, "../../docs/incidents.md")
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, alertsFile), -1)
	assert.Len(t, alerts, len(tested), "each alert has a case in which it fires")
	for alert := range tested {
		assert.Contains(t, runbook, "`"+alert+"`")
	}
}

func TestEveryAlertLinksToTheRunbook(t *testing.T) {
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert       string
				Annotations map[string]string
			}
		}
	}
	// A team edits the one place where the link is written.
	const link, own = "docs/incidents.md#the-alerts", "own/incidents.md#the-alerts"
	require.NoError(t, yaml.Unmarshal([]byte(strings.Replace(readFile(t, alertsFile), link, own, 1)), &file))
	links := make(map[string]bool)
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			if rule.Alert != "" {
				links[rule.Annotations["runbook_url"]] = true
			}
		}
	}
	assert.Equal(t, map[string]bool{own: true}, links)
	assert.Contains(t, readFile(t, "../../docs/incidents.md"), "\n## The alerts\n")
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
	var queries []expectation
	for _, panel := range dashboard.Panels {
		require.NotEmpty(t, panel.Targets)
		for _, target := range panel.Targets {
			queries = append(queries, holds(strings.NewReplacer("$__rate_interval", "2m", "$dependency", ".*").Replace(target.Expr)))
		}
	}
	require.NotEmpty(t, queries)

	s := record(t, func(t *testing.T, s *scraper) func(context.Context, int) {
		b := budgetFor("ledger", policy.Keyed)
		observing := b
		observing.Observe = true
		optional := func(ctx context.Context, c testsvc.TestServiceClient) error { return get(policy.Optional(ctx), c) }
		acts := []func(context.Context, int){
			ledger(1, observing, optional, unavailable, 1)(t, s), switchedOff(-1)(t, s), ledger(1, b, get, unavailable, 1)(t, s),
			misconfigured(t, s), ledger(1, b, charge, unavailable, 1)(t, s), ledger(1, b, get, retrytest.PushBack(-1), 1)(t, s), watching(t, s),
		}
		return func(ctx context.Context, tick int) { acts[tick%len(acts)](ctx, tick) }
	})
	s.check(t, queries...)

	// A wrong label in a "by" or a legend would still find data.
	names := regexp.MustCompile(`retrybudget_\w+`)
	exported := names.FindAllString(strings.Join(slices.Collect(maps.Keys(s.series)), " "), -1)
	assert.Subset(t, slices.Compact(slices.Sorted(slices.Values(exported))), names.FindAllString(text+readFile(t, alertsFile), -1))
}
