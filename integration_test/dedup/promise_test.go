package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
)

// TestEachWriteTakesEffectOnce states the promise of docs/writes.md. It runs random programs under random
// faults: each intended write takes effect at most once, and exactly once if the program succeeds.
func TestEachWriteTakesEffectOnce(t *testing.T) {
	// The race detector gets the last seeds, since too few of the first are rescued for the check at the end.
	const seeds = 600
	cases := underrace.Shrink(seeds, 150)
	var succeeded, rescued, held, exempt, recalled int
	for seed := uint64(seeds - cases); seed < seeds; seed++ {
		bubble(t, fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, seed)
			program := w.compose(rand.New(rand.NewPCG(seed, 1)), 4)
			addPrices(rand.New(rand.NewPCG(seed, 2)), program, false, false)
			err := w.run(t.Context(), program)
			time.Sleep(time.Hour) // Handlers may outlive their callers.

			intended, outside := map[string]int{}, map[string]bool{}
			w.intend(program, exposure{}, intended, outside)
			for account, times := range intended {
				if err == nil {
					assert.GreaterOrEqual(t, w.effects[account], times, "%s was lost in %v", account, program)
				}
				if outside[account] {
					exempt++
					continue
				}
				held++
				assert.LessOrEqual(t, w.effects[account], times, "%s was repeated in %v", account, program)
			}
			recalled += w.recalled
			if err == nil {
				succeeded++
				if w.reruns > 0 {
					rescued++
				}
			}
		})
	}
	// A library that never reran anything would keep the promise too.
	t.Logf("%d of %d programs succeeded, %d after a rerun; %d accounts held to the promise, %d exempt", succeeded, cases, rescued, held, exempt)
	assert.Greater(t, rescued, cases/5)
	assert.Greater(t, recalled, cases/5, "prices that a rerun remembered")
	assert.Greater(t, held, 10*exempt)
}

// A kind is what one step of a program does with the steps inside it.
type kind string

const (
	write         kind = "write"
	do            kind = "Do"
	doWithKey     kind = "Do with a key"
	deduplicated  kind = "deduplicated handler"
	scopedRelay   kind = "gateway with a Scope"
	unscopedRelay kind = "gateway without a Scope"
)

type step struct {
	kind kind
	// name is a write's account. Other steps have a name of their own.
	name   string
	inside []*step
	// safety is what the step's caller says of it, if it is a call.
	safety policy.Safety
	fanOut bool
	// The step's first run fails after its work, or cancels its work after a while.
	failsOnce  bool
	cancelsAt  time.Duration
	hasOwnKeys bool
	// priced says that a write's amount is new each time that it is read.
	priced bool
}

func (s *step) String() string {
	if s.kind == write {
		return s.name
	}
	return fmt.Sprintf("%s %s%v", s.kind, s.name, s.inside)
}

// A world is a bank, a server of each kind, and what has happened to them.
type world struct {
	seed    uint64
	steps   map[string]*step
	clients map[kind]map[policy.Safety]caller

	mu                      sync.Mutex
	effects, arrivals, runs map[string]int
	reruns                  int
	// prices counts the prices that were read, and recalled those that Remember gave again.
	prices, recalled int
	// unheard holds the steps that may have run without their answer reaching their caller.
	unheard map[string]bool
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{
		seed: seed, steps: map[string]*step{}, clients: map[kind]map[policy.Safety]caller{},
		effects: map[string]int{}, arrivals: map[string]int{}, runs: map[string]int{}, unheard: map[string]bool{},
	}
	once := func() grpc.UnaryServerInterceptor {
		once, err := idempotency.UnaryServerInterceptor(retrytest.NewDurableStore(), idempotency.OneTenant)
		require.NoError(t, err)
		return once
	}
	for k, chain := range map[kind][]grpc.UnaryServerInterceptor{
		write:         {once()},
		deduplicated:  append(signals(t)[:seed%2], once()),
		scopedRelay:   signals(t, interceptor.WithScope(idempotency.OneTenant)),
		unscopedRelay: signals(t),
	} {
		server := rig.Serve(t, &rig.Service{OnCharge: w.serve}, grpc.UnaryInterceptor(w.misbehave), grpc.ChainUnaryInterceptor(chain...))
		w.clients[k] = map[policy.Safety]caller{}
		for _, safety := range []policy.Safety{policy.Keyed, policy.Confirmed} {
			b := policy.WebRequest()
			if b.Safety = safety; k != write && seed%3 != 0 {
				b.AttemptTimeout, b.Total = 6*time.Second, 20*time.Second
			}
			retry, err := interceptor.New(b)
			require.NoError(t, err)
			w.clients[k][safety] = caller{server.Client(t, retry.DialOptions(grpc.WithChainUnaryInterceptor(w.listen))...)}
		}
	}
	return w
}

// compose returns a program in which steps lie up to depth deep around the writes.
func (w *world) compose(r *rand.Rand, depth int) *step {
	s := &step{kind: write, name: "account-" + strconv.Itoa(r.IntN(12)), safety: policy.Keyed}
	if r.IntN(8) == 0 {
		s.safety = policy.Confirmed
	}
	if depth == 0 || depth < 4 && r.IntN(3) == 0 {
		return s
	}
	s.kind = []kind{do, do, doWithKey, deduplicated, scopedRelay, unscopedRelay}[r.IntN(6)]
	s.name, s.hasOwnKeys = strconv.Itoa(len(w.steps)), s.kind == doWithKey
	s.fanOut, s.failsOnce = r.IntN(2) == 0, r.IntN(4) == 0
	if r.IntN(10) == 0 {
		s.cancelsAt = time.Duration(1+r.IntN(30)) * ms
	}
	w.steps[s.name] = s
	for range 1 + r.IntN(2) {
		inner := w.compose(r, depth-1)
		s.inside, s.hasOwnKeys = append(s.inside, inner), s.hasOwnKeys || inner.hasOwnKeys
		// The same step twice is two pieces of work, unless a key says that they are one.
		if !inner.hasOwnKeys && r.IntN(5) == 0 {
			s.inside = append(s.inside, inner)
		}
	}
	return s
}

// addPrices gives a moving price to half the writes for which Remember outlasts every rerun. Those are the writes of a
// deduplicated handler, and of a Do that lies in no handler. A gateway has nowhere to keep a value.
func addPrices(r *rand.Rand, s *step, remembers, inHandler bool) {
	switch s.kind {
	case write:
		s.priced = remembers && r.IntN(2) == 0
	case deduplicated:
		remembers, inHandler = true, true
	case scopedRelay, unscopedRelay:
		remembers, inHandler = false, true
	case do, doWithKey:
		remembers = remembers || !inHandler
	}
	for _, inner := range s.inside {
		addPrices(r, inner, remembers, inHandler)
	}
}

func (w *world) price(ctx context.Context, s *step) (int64, error) {
	if !s.priced {
		return 0, nil
	}
	recalled := 1
	quote, err := idempotency.Remember(ctx, s.name, func(context.Context) (*response, error) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.prices++
		recalled = 0
		return &response{AmountCents: int64(w.prices)}, nil
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.recalled += recalled
	return quote.GetAmountCents(), err
}

func (w *world) run(ctx context.Context, s *step) error {
	budget := policy.WebRequest()
	if w.seed%4 != 0 {
		budget = policy.MessageHandler()
	}
	work := func(ctx context.Context) error { return w.work(ctx, s) }
	switch s.kind {
	case do:
		return policy.Do(ctx, budget, work)
	case doWithKey:
		return policy.Do(ctx, budget, work, policy.WithKey("jobs", s.name))
	default:
		cents, err := w.price(ctx, s)
		if err != nil {
			return err
		}
		return w.clients[s.kind][s.safety].send(ctx, "", &request{Account: s.name, AmountCents: cents}).err
	}
}

// work is one run of a function or a handler.
func (w *world) work(ctx context.Context, s *step) error {
	w.mu.Lock()
	w.runs[s.name]++
	first := w.runs[s.name] == 1
	if w.runs[s.name] == 2 && (s.failsOnce || s.cancelsAt > 0) {
		w.reruns++
	}
	w.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if first && s.cancelsAt > 0 {
		defer time.AfterFunc(s.cancelsAt, cancel).Stop()
	}
	errs := make([]error, len(s.inside))
	if s.fanOut {
		rig.InParallel(len(errs), func(i int) { errs[i] = w.run(ctx, s.inside[i]) })
	} else {
		for i := 0; i < len(errs) && errors.Join(errs...) == nil; i++ {
			errs[i] = w.run(ctx, s.inside[i])
		}
	}
	if errors.Join(errs...) != nil || first && s.failsOnce {
		return errDown // Every failure invites a rerun, which is the hardest case.
	}
	return nil
}

func (w *world) serve(ctx context.Context, req *request) (*response, error) {
	if s := w.steps[req.GetAccount()]; s != nil {
		return new(response), w.work(ctx, s)
	}
	w.mu.Lock()
	w.effects[req.GetAccount()]++
	w.mu.Unlock()
	if w.roll(req.GetAccount()) < 10 {
		time.Sleep(2 * time.Second) // This outlasts an attempt.
	}
	return new(response), nil
}

// roll returns a number below 100. Each name has its own dice, so that scheduling has little say.
func (w *world) roll(name string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.arrivals[name]++
	dice := fnv.New64()
	_, _ = fmt.Fprint(dice, name, " ", w.arrivals[name]) // A hash takes any write.
	return rand.New(rand.NewPCG(w.seed, dice.Sum64())).IntN(100)
}

// misbehave stands before each server. It signs the answers that it lets through.
func (w *world) misbehave(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
	time.Sleep(5 * ms)
	name := req.(*request).GetAccount()
	dice := w.roll(name)
	if !strings.HasPrefix(name, "account") {
		dice *= 2
	}
	if dice < 4 {
		err = errDown
	} else {
		reply, err = next(ctx, req)
		time.Sleep(5 * ms)
	}
	switch {
	case dice >= 4 && dice < 12:
		return nil, errDown
	case dice >= 12 && dice < 16:
		<-ctx.Done()
		return nil, ctx.Err()
	}
	_ = grpc.SetTrailer(ctx, metadata.Pairs("heard", "yes")) // It fails only if the caller has gone.
	return reply, err
}

// listen sees each attempt, and notes those whose answer did not come back. An early stop stands in for an answer.
func (w *world) listen(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	var header, trailer metadata.MD
	err := next(ctx, method, req, reply, cc, append(slices.Clip(opts), grpc.Header(&header), grpc.Trailer(&trailer))...)
	if trailer["heard"] == nil && header["retry-early-stop"] == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.unheard[req.(*request).GetAccount()] = true
	}
	return err
}

// An exposure is the one thing in these programs that the promise leaves out: a gateway that keeps no
// record is run again because its answer was lost, and one without a Scope then makes new keys.
type exposure struct{ runAgain, newKeys bool }

// intend counts the writes that one run of s stands for, and notes the accounts that lie outside the promise.
func (w *world) intend(s *step, e exposure, intended map[string]int, outside map[string]bool) {
	w.mu.Lock()
	sentAgain := w.unheard[s.name] && s.safety == policy.Keyed
	w.mu.Unlock()
	switch s.kind {
	case write:
		intended[s.name]++
		outside[s.name] = outside[s.name] || e.newKeys
	case doWithKey:
		e.newKeys = false
	case deduplicated:
		e.runAgain = e.newKeys
	case scopedRelay:
		e.runAgain = e.runAgain || sentAgain
	case unscopedRelay:
		e.runAgain = e.runAgain || sentAgain
		e.newKeys = e.runAgain
	case do:
	}
	for _, inner := range s.inside {
		w.intend(inner, e, intended, outside)
	}
}
