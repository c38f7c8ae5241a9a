package idempotency

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// A keyedRequest is a request that has a key.
type keyedRequest struct {
	*deduplicator
	ctx                 context.Context
	tenant, method, key string
	request             proto.Message
	claim               Claim
	// plainFingerprint, if not nil, is another fingerprint that a record of the same request may have.
	// Older servers did not sort a map inside an Any before they hashed it.
	plainFingerprint *[sha256.Size]byte
	// keyIsFree is set once it is known that the request had no effect, and that a duplicate would run anew.
	keyIsFree bool
	// watched is the request as interceptor.NewServer watches it for a stall, or nil.
	watched *stall.Request
}

func (d *deduplicator) covers(ctx context.Context, method string, req any) bool {
	return !d.idempotent.Get(method, descriptor.Idempotent) && (d.methods == nil || matches(ctx, d.methods, method, req))
}

func matches(ctx context.Context, m selector.Matcher, method string, req any) bool {
	return m.Match(ctx, interceptors.NewServerCallMeta(method, nil, req))
}

// identify returns nil for a request that has no key and needs none.
func (d *deduplicator) identify(ctx context.Context, method string, req any) (*keyedRequest, error) {
	key, err := d.keyOf(ctx, method, req)
	if key == "" {
		return nil, err
	}
	tenant, err := keys.ResolveScope(ctx, d.scope)
	if err != nil {
		return nil, err
	}
	c := &keyedRequest{deduplicator: d, ctx: ctx, tenant: tenant, method: method, key: key, request: message.Of(req), claim: Claim{
		ID: recordID(tenant, method, key), Lease: d.lease, Retention: d.retention,
	}}
	if c.request == nil {
		return nil, status.Errorf(codes.Internal, "idempotency: %T is not a protobuf message; leave its method out with WithMethods", req)
	}
	if err := c.takeFingerprint(); err != nil {
		return nil, err
	}
	if outer := executionFrom(ctx); outer != nil && outer.claim.ID == c.claim.ID {
		// It would wait for itself.
		return nil, status.Error(codes.Internal, "idempotency: the interceptor is installed twice")
	}
	rand.Read(c.claim.Holder[:])
	return c, nil
}

func (d *deduplicator) keyOf(ctx context.Context, method string, req any) (string, error) {
	key, err := keys.Inbound(ctx)
	if err != nil {
		return "", err
	}
	if id := d.requestIDOf(req); id != "" {
		if err := keys.Check(id); err != nil {
			return "", status.Errorf(codes.InvalidArgument, "request_id: %s", status.Convert(err).Message())
		}
		return id, nil
	}
	if key == "" && d.required != nil && matches(ctx, d.required, method, req) {
		return "", status.Errorf(codes.InvalidArgument, "this method needs an %s", wire.Key)
	}
	return key, nil
}

func (d *deduplicator) requestIDOf(req any) string {
	if !d.requestID || message.Of(req) == nil {
		return ""
	}
	m := message.Of(req).ProtoReflect()
	field := m.Descriptor().Fields().ByName("request_id")
	// Has keeps out a proto2 default, which would give every call the same key.
	if field == nil || field.Kind() != protoreflect.StringKind || field.IsList() || !m.Has(field) {
		return ""
	}
	return m.Get(field).String()
}

func (c *keyedRequest) takeFingerprint() (err error) {
	if c.fingerprint != nil {
		c.claim.Fingerprint, err = c.fingerprint.Sum(c.ctx, c.request)
		return err
	}
	canonical, plain, err := message.Encode(c.request)
	c.claim.Fingerprint = sha256.Sum256(canonical)
	if !bytes.Equal(canonical, plain) {
		c.plainFingerprint = new(sha256.Sum256(plain))
	}
	return keys.FingerprintError(err)
}

// recordID must never change: a record that is not found is a second run.
func recordID(scope, method, key string) [sha256.Size]byte {
	return hashFields("retrybudget/record/1", scope, method, key)
}

func hashFields(fields ...string) [sha256.Size]byte {
	var space [512]byte
	text := space[:0]
	for _, field := range fields {
		text = appendField(text, field)
	}
	return sha256.Sum256(text)
}
