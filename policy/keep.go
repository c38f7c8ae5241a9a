package policy

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// Keep is [Retrier.Do] for work that may last for weeks, such as a watch. It runs fn again whenever fn fails
// retryably, and returns nil when fn does. fn owns its stream and its cursor, and carries on where it stopped.
// It runs on the caller's goroutine with no timeout. Its context ends when it returns, which frees its streams.
//
// fn calls progress each time that it has dealt with a message and moved its cursor. Keep then starts counting
// MaxAttempts and Total afresh, so they limit only how long the work may fail without making progress. A run also
// renews them if it has waited a second for a stream that may stay quiet. progress is cheap, safe for concurrent use,
// and does nothing once its run has ended.
//
// Keep and the calls that fn makes do not multiply each other's retries: when Keep runs fn again, those calls get one
// attempt each until fn calls progress.
//
// A rerun makes the writes since the last progress again, so Keep gives them the same idempotency keys as before. If
// one of them could take effect twice, Keep does not rerun fn. So declare the watched method Idempotent, or opening the
// watch may count as such a write. And do not call progress for a message that leaves the cursor where it was, such as
// a server's greeting: Keep would forget the keys, and a write that the rerun has yet to make again would get a new
// one.
//
// Keep uses the budget that has no Method. It looks that up again at each failure, so an Update reaches work that is
// under way. If a call inside fn uses up its own attempts and fn returns that error, Keep ends too, unless the call
// only failed to connect or met a stalled server. To end Keep, cancel ctx. If you only close the connection, Keep does
// not learn of that until its next run.
//
// What follows a retryable failure depends on the run that failed, and the same holds for interceptor.Resume:
//   - If it lasted a second, and made progress or was quiet, the attempts and Total are renewed. The next run is
//     free. It starts after BaseDelay, held to between 10 ms and a second, give or take 30%.
//   - If it made progress but broke sooner, they are renewed with one attempt used, and the wait grows with each
//     such break to at least a second. The retry takes a token, which comes back when it delivers.
//   - If it could not connect, it uses no attempt or token, but Total runs on. The wait doubles up to a second.
//   - If a stalled server refused it, the same holds, and Total is renewed too.
//   - If it made no progress and ran out an IdleTimeout of a second or more, it uses an attempt, but no time or
//     token.
//   - Otherwise it counts as an attempt of any call does.
//
// A run is quiet if fn waited a second in Recv with no timeout running, and IdleTimeout did not end it. A run that
// had no response from a gRPC stream is also quiet if it lasted for Total, so a function that uses another protocol
// should call progress. Call it for a heartbeat too, if that shows that you are up to date.
func (r *Retrier) Keep(ctx context.Context, fn func(ctx context.Context, progress func()) error) error {
	var c Call
	step, err := c.beginLoop(ctx, r, kept)
	if err != nil {
		return err
	}
	defer c.endLoop()
	for keeper := layer.NewKeeper(c.run); c.awaitRun(&step); keeper = keeper.Rerun() {
		step = c.reportRun(step, c.keepOnce(step, fn, keeper))
	}
	return step.Err
}

// timeoutSlack is added to AttemptTimeout before Keep assumes that a run which has not failed is healthy. It gives a
// call inside the run the time to report its own timeout first.
const timeoutSlack = 50 * time.Millisecond

// A keptRun is one run of Keep's function. Other goroutines may report on it while it lasts.
type keptRun struct {
	call   *Call
	step   Step
	keeper *layer.Keeper
	// run.HasResponded reports whether the function has called progress.
	run *layer.Run

	// mu guards the call until the run has ended.
	mu    sync.Mutex
	ended bool
}

func (c *Call) keepOnce(step Step, fn func(context.Context, func()) error, keeper *layer.Keeper) Failure {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	k, began := &keptRun{call: c, step: step, keeper: keeper}, time.Now()
	if keeper.OnAnswer = k.establish; !c.budget.Observe {
		keeper.IdleTimeout = c.budget.IdleTimeout
	}
	k.run = c.beginRun(ctx, layer.Terms{Retry: c.tally.started > 1}, keeper, nil)
	defer k.end()
	if c.awaited() {
		// Other calls may be waiting for this run's result, which could be weeks away. If the function uses none of our
		// streams, we cannot see its server answer. So count the run as a success once it outlasts AttemptTimeout.
		defer time.AfterFunc(clock.Add(c.limits.timeout, timeoutSlack), func() {
			defer fault.Contain(ctx, c.retrier.Logger)
			k.establish()
		}).Stop()
	}

	err := fn(k.run, k.progress)
	if k.end(); err == nil {
		return Failure{}
	}
	c.adopt(Request{})
	now, progressed := time.Now(), k.run.HasResponded()
	f := Failure{Err: err, Unrepeatable: k.run.Writes().Unrepeatable(), Resume: func() (bool, bool) { return progressed, true }}
	f.beneath, _ = k.run.Pushback().Gathered(now)
	if keeper.Quiet.Load() || fault.IsSilence(err) {
		f.Idle = now.Sub(began)
	}
	f.busy = keeper.Delivered.Load()
	if e, ok := errors.AsType[*Error](err); ok {
		// A call that never reached a handler has added no load, so its giving up is no reason to stop.
		f.ignoresBeneath, f.report = e.neverSent || e.stalled, &health.Report{Stalled: e.stalled}
		if !progressed && f.Idle == 0 {
			f.timedOut, f.NeverSent = e.timedOut, e.neverSent && !match.Repeats(c.budget.Safety, false)
		}
	}
	return f
}

func (k *keptRun) progress() {
	if !k.run.HasResponded() {
		k.establish()
	}
	k.keeper.Progress(k.run)
}

func (k *keptRun) establish() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.ended {
		k.call.Established(k.step, time.Now())
	}
}

func (k *keptRun) end() {
	k.run.End()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ended = true
}
