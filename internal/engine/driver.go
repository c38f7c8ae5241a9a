package engine

import (
	"cmp"
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/run/first"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/run/loops"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// A Request is what a transport knows about a call before it begins.
type Request struct {
	policy.Request
	// Stream says that the call has no single request message.
	Stream bool
	// ClientStream says that its caller can send any number of them.
	ClientStream bool
	// IsRetry says that the call is made for the retry of a layer around the transport, and ByMiddleware that
	// it is itself the retry of an interceptor there.
	IsRetry, ByMiddleware bool
	Unserved              Unserved
	// KeyInvitesResend says that a proxy may send the request again by itself if it has a key, as net/http does when
	// there is no body.
	KeyInvitesResend bool
	// KeyOnlyIfKeyed says to give a Confirmed call no key but its caller's.
	KeyOnlyIfKeyed bool
	// Retrier, if not nil, takes the place of the Client's. It comes from WithOwnGate.
	Retrier *policy.Retrier
	// Endpoint is nil for gRPC.
	Endpoint Endpoint
	// InAttempt says that an inner interceptor is making this call, during an attempt on the same dependency.
	InAttempt bool
	// OwnCredentials says that the call has credentials that other calls on its connection may lack.
	OwnCredentials bool
	// KeyChoice is what the caller's options say about the key.
	KeyChoice keys.Choice
	// HeaderKeys are the keys that the caller put in the call's headers. InboundKeys are those of the
	// request being served, and matter only if there are HeaderKeys.
	HeaderKeys, InboundKeys []string
}

// A Target answers the questions about a call that cost too much to answer in every Request.
type Target interface {
	loops.Subject
	// Message returns the request message as the caller gave it, or nil for a stream.
	Message() any
	// Address returns the name that the server was dialled by, which the connections of a pool share.
	Address() string
	// Fingerprint returns a hash of the request message that holds in any process, or nil if it cannot be hashed.
	Fingerprint() []byte
	// Confirmation returns where to keep what is learnt about this method on this connection, if it is Confirmed.
	Confirmation() *Confirmation
}

// A Driver takes one call through policy's state machine. It also holds the call's key, and what it tells the handler
// or the Do around it. One goroutine uses it at a time.
type Driver struct {
	client               *Client
	retrier              *policy.Retrier
	ctx                  context.Context
	method               string
	stream, clientStream bool
	// machine is nil while the call is on the short way, and first is unused if it never was.
	machine  *policy.Call
	first    first.Attempt
	budget   *policy.Budget
	endpoint Endpoint
	// support is nil until keySupport has looked it up.
	support *keySupport
	// confirmation is nil unless the method is Confirmed.
	confirmation *Confirmation

	// askedKeys is what the caller said about the key.
	askedKeys keyRequest
	key       string
	derived   keys.Derived
	// deriver is where derived came from. The run's may have changed by the time that the call ends.
	deriver *keys.Deriver
	// keyHazard says which reruns would send the write under another key.
	keyHazard layer.Hazard

	// run is the handler or the Do that the call is made in, or nil. counted is the Hazard that was last
	// counted among its writes.
	run     *layer.Run
	counted layer.Hazard
	// maybeSent is set once any attempt may have reached a server.
	maybeSent bool
	// unrepeatable is set once it is known that making the call again would repeat a write, whatever its key.
	unrepeatable bool
	// inDoubt says that the call has been given to the run's writes as one in doubt.
	inDoubt bool

	// lastRoute is that of the latest attempt, or nil.
	lastRoute *replica.Route
	exposure  exposure
	// retried is set once a second attempt has been steered.
	retried bool

	// ownsRun says that run was begun for this call alone.
	ownsRun bool
	handler inHandler
	outerCall
}

// Begin makes c ready for its first step. Unless it returns an error, the transport must call End.
func Begin[T Target](ctx context.Context, c *Driver, client *Client, target T, req Request, now time.Time) error {
	c.client, c.method, c.stream, c.run = client, req.Method, req.Stream, layer.From(ctx)
	c.clientStream, c.retrier, c.endpoint = req.ClientStream, cmp.Or(req.Retrier, client.Retrier), req.Endpoint
	c.askedKeys = keyRequest{req.KeyChoice, strings.Join(req.HeaderKeys, "\n")}
	if client.Outer != nil && !c.stream {
		joinOperation(c, target, c.run, &req, now)
	}
	terms := layer.Terms{InAttempt: req.InAttempt, Hidden: joinHandler(c, target, c.run, &req)}
	terms.Retry = terms.Hidden || req.IsRetry || req.ByMiddleware && c.operation == nil
	if c.ownsRun = terms.Retry || terms.InAttempt; c.ownsRun {
		c.run = layer.Begin(ctx, terms)
		ctx = c.run
	}
	c.ctx = ctx
	c.beginMachine(req.Request, now)
	if req.Path != "" {
		c.method = c.budget.Method
		// HTTP servers that deduplicate do not say so. But a request is Keyed only on the word of its caller or the policy.
		if c.budget.Safety == policy.Keyed {
			store(&c.keySupport().acknowledged, true)
		}
	}
	c.reportHandler(req.Unserved)
	if err := c.obeyLateStop(now); err != nil {
		return err
	}
	if c.budget.Safety == policy.Confirmed {
		c.confirmation = target.Confirmation()
	}
	if c.key == "" {
		if err := chooseKey(c, target, req); err != nil {
			return err
		}
	}
	// Such a resend would repeat the write unless the server deduplicates. A key that only this process could
	// give again is of no use until that is known, since the call will not be retried.
	if req.KeyInvitesResend && c.budget.Safety == policy.Confirmed && c.keyHazard != layer.RerunSafe && !c.deduplicated() {
		c.key = ""
	}
	if req.KeyOnlyIfKeyed && c.budget.Safety == policy.Confirmed && !req.HasKey && req.KeyChoice.Mode != keys.Given {
		c.key = ""
	}
	// The run around the call may end while the call is in flight, so the write is counted before it is sent.
	c.countWrite(c.hazard())
	if c.inDoubt = c.run != nil && c.serverMayWriteUnrepeatably(); c.inDoubt {
		c.run.Writes().CountDoubt(1)
	}
	return nil
}

// End tells the handler or the Do around the call whether it left a write behind.
func (c *Driver) End() {
	if c.inDoubt {
		defer c.run.Writes().CountDoubt(-1) // By then any write that the server reported has been counted.
	}
	if c.maybeSent {
		c.countWrite(c.hazard())
		c.run.Writes().Settle(c.counted)
		if c.counted == layer.RepeatsAlways && c.strayIsOnlySuspected() {
			c.run.Writes().NoteOnlySuspected()
		}
		return
	}
	c.countWrite(layer.RerunSafe)
	if c.derived.Key != "" {
		c.deriver.GiveBack(c.derived)
	}
}

// hazard says which reruns would repeat the call's write, if it is sent.
func (c *Driver) hazard() layer.Hazard {
	switch safety := c.budget.Safety; {
	case c.run == nil, safety == policy.Idempotent:
		return layer.RerunSafe
	case c.unrepeatable, match.Repeats(safety, c.deduplicated()), safety == policy.Keyed && c.rerunMayStray():
		return layer.RepeatsAlways
	case safety == policy.Confirmed, c.keySupport().keyMatters(c.stream):
		return c.keyHazard
	default:
		return layer.RerunSafe
	}
}

// countWrite replaces the call's entry in the run's writes. It adds before it takes away, so that a
// concurrent reader never sees the count at zero in between.
func (c *Driver) countWrite(hazard layer.Hazard) {
	c.run.Writes().Count(hazard, 1)
	c.run.Writes().Count(c.counted, -1)
	c.counted = hazard
}

func (c *Driver) deduplicated() bool {
	return c.confirmation != nil && c.key != "" && c.confirmation.durable.Load()
}

// MayRepeat reports whether the call's Safety, and all that is known of its server, allow a request that may have run
// to be sent again.
func (c *Driver) MayRepeat() bool {
	return !match.Repeats(c.budget.Safety, c.deduplicated()) && (c.budget.Safety != policy.Keyed || c.keySupport().distrustLeft.Load() == 0)
}

// Context returns the context that the call's attempts derive from.
func (c *Driver) Context() context.Context { return c.ctx }

// Budget returns the call's budget, which must not be changed.
func (c *Driver) Budget() *policy.Budget { return c.budget }

// Key returns the idempotency key that the next attempt carries, or "".
func (c *Driver) Key() string { return c.key }

// MaybeSent reports whether any attempt may have reached a server.
func (c *Driver) MaybeSent() bool { return c.maybeSent }

// AssumeSent is for a transport that has lost track of an attempt, say through a panic.
func (c *Driver) AssumeSent() { c.maybeSent = true }

// Responded is [policy.Call.Responded]. route is the attempt's.
func (c *Driver) Responded(sent policy.Step, route *replica.Route) {
	c.establish(sent, true)
	route.Responded()
	c.handler.calls.Answered(c.handler.method, loops.Repeat{})
	// No layer above can retry a stream that has responded, so it may resume.
	if c.ownsRun {
		c.run.Responded()
	}
	if k := c.Keeper(); k != nil {
		k.Delivered.Store(true)
	}
}

// Established is [policy.Call.Established].
func (c *Driver) Established(sent policy.Step) { c.establish(sent, false) }

// Keeper returns the Keep that the call is made in, or nil.
func (c *Driver) Keeper() *layer.Keeper { return c.run.Keeper() }

// Awaited reports whether other calls may be waiting to hear how the running attempt goes: it may be a probe, hold
// a token, or be part of a Keep. Otherwise a stream can save itself the timer for [Driver.Established].
func (c *Driver) Awaited() bool { return c.budget.MaxPause > 0 || c.retried || c.Keeper() != nil }

// A Plan is what a transport needs to know to make one attempt.
type Plan struct {
	Deadline time.Time
	// Key is the idempotency key, or "".
	Key string
	// Previous is the number of attempts before this one.
	Previous int

	// ByCallersDeadline says that the attempt can use its caller's context as it is: that ends by Deadline, and nothing
	// is expected to end the attempt sooner.
	ByCallersDeadline bool

	beneathRetry bool
}

// Plan returns the Plan for a Send step.
func (c *Driver) Plan(step policy.Step) Plan {
	if c.maybeSent {
		c.warnIfUnacknowledged()
	}
	return Plan{
		Deadline: step.Deadline, Key: c.key, Previous: step.Previous, beneathRetry: c.run.BeneathRetry(),
		ByCallersDeadline: c.machine == nil && c.first.Allowed < c.budget.AttemptTimeout && c.client.neverInterrupts(),
	}
}

// AppendHeaders appends the headers that the attempt carries, as a name and then a value for each.
func (p Plan) AppendHeaders(pairs []string) []string {
	if p.Key != "" {
		pairs = append(pairs, wire.Key, p.Key)
	}
	if p.Previous > 0 {
		pairs = append(pairs, wire.PreviousAttempts, strconv.Itoa(p.Previous))
	}
	if p.beneathRetry {
		pairs = append(pairs, wire.Upstream, "1")
	}
	return pairs
}
