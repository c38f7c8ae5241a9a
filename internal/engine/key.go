package engine

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// A keyRequest is all that a caller has said about a call's key. Equal calls that differ in it are different writes.
type keyRequest struct {
	choice     keys.Choice
	headerKeys string
}

// chooseKey settles the key of all the call's attempts. The caller's options come first, then its headers,
// then a key derived from the enclosing handler or Do, then a random one. A key of the caller's own is
// trusted to be the same on a rerun.
func chooseKey[T Target](c *Driver, target T, req Request) (err error) {
	switch choice := req.KeyChoice; {
	case choice.Mode == keys.Given:
		c.key = choice.Value
		return keys.CheckOutbound(c.key)
	case choice.Mode == keys.Fresh:
		c.UseFreshKey()
		return nil
	case choice.Mode == keys.Step && choice.Value == "":
		return status.Error(codes.InvalidArgument, "call option Step needs a name")
	}

	deriver := c.run.Keys()
	if c.key, err = c.keyFromHeaders(req, deriver); c.key != "" || err != nil {
		return err
	}
	if c.budget.Safety != policy.Keyed && c.budget.Safety != policy.Confirmed {
		return nil
	}
	if deriver != nil {
		err = deriveKey(c, target, deriver, req)
	}
	if c.key == "" {
		c.UseFreshKey()
	}
	return err
}

// keyFromHeaders returns the key in the call's headers, if any.
//
// A handler that copies its request's headers onward puts that request's own key there, on every call that
// it makes. A derived key is better, since it differs from call to call. But one from a Do's random parent
// changes when the handler is rerun, so in that case the copied key stays.
func (c *Driver) keyFromHeaders(req Request, deriver *keys.Deriver) (string, error) {
	values := req.HeaderKeys
	if len(values) == 0 {
		return "", nil
	}
	if deriver != nil && !deriver.Parent.Random {
		values = slices.DeleteFunc(slices.Clone(values), req.isInboundKey)
	} else if req.copiesKey() {
		c.run.Writes().NoteKeyPassedOn()
	}
	key, err := keys.One(values)
	if key != "" {
		err = keys.CheckOutbound(key)
	}
	return key, err
}

func (r Request) isInboundKey(key string) bool { return slices.Contains(r.InboundKeys, key) }

// copiesKey reports whether the call's headers hold the key of the request being served, as a proxy's do.
func (r Request) copiesKey() bool { return slices.ContainsFunc(r.HeaderKeys, r.isInboundKey) }

// keyMethod returns what stands for a method in a derived key. For HTTP it is the verb alone, since the rest of
// the name comes from the policy or a router, and a key must outlast a change to those.
func keyMethod(name string) string {
	verb, _ := match.SplitHTTP(name)
	return cmp.Or(verb, name)
}

// identify returns what stands for the call in its derived key, or no Kind if nothing can.
//
// A proxy cannot hash a body that it streams through. But the key that it has copied says that the call forwards the
// request being served, so the call's path is enough. Any other call that cannot be hashed might be a different write
// in each run, and a server that saw one key on two different writes would drop the second.
func identify[T Target](target T, req Request) (kind keys.Kind, subject []byte) {
	switch {
	case req.KeyChoice.Mode == keys.Step:
		return keys.ByStep, []byte(req.KeyChoice.Value)
	case req.Stream:
		return keys.ByStream, nil
	}
	if sum := target.Fingerprint(); sum != nil {
		return keys.ByRequest, sum
	}
	if req.copiesKey() {
		return keys.ByForwarding, []byte(req.Path)
	}
	return "", nil
}

// deriveKey leaves the call with no key if nothing identifies it, or its run can derive no more.
func deriveKey[T Target](c *Driver, target T, deriver *keys.Deriver, req Request) (err error) {
	w := keys.Write{Method: keyMethod(c.method), Destination: target.Destination()}
	if w.Kind, w.Subject = identify(target, req); w.Kind == "" {
		return nil
	}
	c.deriver = deriver
	if c.derived, err = deriver.Derive(c.ctx, w); err != nil {
		return err
	}
	if err := c.checkOrder(c.derived.Order); err != nil {
		return err
	}
	if c.key = c.derived.Key; c.key != "" {
		c.keyHazard = hazardOf(c.run, deriver)
		// Only their order tells two forwarded bodies for one path apart, so a rerun could give one the other's key.
		// The key protects a request that is submitted again anyway, but we never invite that.
		if w.Kind == keys.ByForwarding {
			c.keyHazard = layer.RepeatsAlways
		}
		return nil
	}
	c.unrepeatable = true
	if deriver.FirstOverflow() {
		c.warn("a handler or Do has made too many writes to remember their keys, so it will not be run again",
			slog.Int("limit", keys.MaxWrites), slog.String("advice", "split the work, or give each write a key with idempotency.Key"))
	}
	return nil
}

var errReordered = status.Error(codes.FailedPrecondition,
	"equal writes to different servers, or with different metadata, came in another order than in an earlier run; give each its own idempotency.Step")

// checkOrder keeps a run from being rerun if its keys depend on the order of its writes. That holds even if
// this call is never sent, since it has shifted the numbering. If the order has changed already, this
// call's key may be one that its write has not had before, so the call is refused.
func (c *Driver) checkOrder(order keys.Order) error {
	if order.MattersIn == nil {
		return nil
	}
	s := c.keySupport()
	if c.budget.Safety == policy.Keyed && !s.keyMatters(c.stream) {
		return nil
	}
	owner := c.run.Owner(order.MattersIn)
	owner.Writes().Count(layer.RepeatsAlways, 1)
	owner.Writes().Settle(layer.RepeatsAlways)
	if !s.warnedOfOrder.Swap(true) {
		c.warn("equal writes differ only in their server or their metadata, so the handler or Do that makes them will not be run again",
			slog.String("advice", "give each its own idempotency.Step, or a rerun that this process cannot prevent may swap their keys"))
	}
	if order.Changed {
		return errReordered
	}
	return nil
}

// UseFreshKey gives the attempts that follow a random key, which no rerun can reproduce.
func (c *Driver) UseFreshKey() { c.key, c.keyHazard = keys.New(), layer.RepeatsAlways }

func (c *Driver) warnIfUnacknowledged() {
	if c.budget.Safety != policy.Keyed {
		return
	}
	s := c.keySupport()
	if s.acknowledged.Load() {
		return
	}
	for _, o := range c.client.Retrier.Observers() {
		if o.OnUnacknowledged != nil {
			o.OnUnacknowledged(c.ctx, c.budget.Dependency, c.method)
		}
	}
	if !s.warnedOfNoAck.Swap(true) {
		c.warn("retrying a Keyed method whose server has never acknowledged a key: a write may be repeated",
			slog.String("advice", "deduplicate on the server, or set the method's Safety"))
	}
}

func (c *Driver) warn(message string, attrs ...slog.Attr) {
	about := []slog.Attr{slog.String("dependency", c.budget.Dependency), slog.String("method", c.method)}
	c.client.Retrier.Logger().LogAttrs(c.ctx, slog.LevelWarn, message, append(about, attrs...)...)
}

// StepKey returns a key for a write that no transport of ours makes, and counts that write as sent.
func StepKey(ctx context.Context, name string) (string, error) {
	if name == "" {
		return "", status.Error(codes.InvalidArgument, "StepKey needs a name")
	}
	run, key, hazard := layer.From(ctx), keys.New(), layer.RepeatsAlways
	if deriver := run.Keys(); deriver != nil {
		derived, err := deriver.Derive(ctx, keys.Write{Kind: keys.ByStep, Subject: []byte(name)})
		if err != nil {
			return "", err
		}
		if derived.Key != "" {
			key, hazard = derived.Key, hazardOf(run, deriver)
		}
	}
	run.Writes().Count(hazard, 1)
	run.Writes().Settle(hazard)
	return key, nil
}

// hazardOf says which reruns would not reproduce a key from deriver. It also tells run if the key comes from its request's.
func hazardOf(run *layer.Run, deriver *keys.Deriver) layer.Hazard {
	if deriver.Parent.Random {
		return layer.RepeatsOutsideDo
	}
	if deriver.Parent.Method != "" {
		run.Writes().NoteKeyPassedOn()
	}
	return layer.RerunSafe
}
