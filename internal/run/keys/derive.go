package keys

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"sync/atomic"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// A Kind says what identifies a write when its key is derived: its request, a step name that the caller gave it, the
// fact that it opens a stream, or the fact that it forwards the request being served and cannot be hashed.
type Kind string

// These strings are hashed into derived keys, so changing one would change the keys.
const (
	ByRequest    Kind = "request"
	ByStep       Kind = "step"
	ByStream     Kind = "stream"
	ByForwarding Kind = "forwarded"
)

// A Parent is the work that keys are derived from: a keyed request, or one Do.
type Parent struct {
	// Scope returns the tenant. Derive calls it for each write, and not when the request arrives, because a later
	// interceptor may be the one that puts the tenant in the context.
	Scope       func(context.Context) (string, error)
	Key         string
	Method      string
	Fingerprint []byte
	// Random says that Key was made up for one Do. A rerun of anything around that Do gets another.
	Random bool
}

// FixedScope returns a Parent's Scope for a scope that is already known.
func FixedScope(scope string) func(context.Context) (string, error) {
	return func(context.Context) (string, error) { return scope, nil }
}

// ResolveScope calls scope, and turns an empty answer or a plain error into a status.
func ResolveScope(ctx context.Context, scope func(context.Context) (string, error)) (string, error) {
	name, err := scope(ctx)
	if _, isStatus := status.FromError(err); !isStatus {
		return "", status.Errorf(codes.Internal, "idempotency scope: %v", err)
	}
	if err == nil && name == "" {
		return "", status.Error(codes.Internal, "idempotency scope: the Scope function returned an empty scope")
	}
	return name, err
}

// A Deriver gives the calls of one run keys that a rerun reproduces. It is safe for concurrent use.
type Deriver struct {
	Parent Parent

	counter counter
	// loop is set for a run of a Do.
	loop       *Loop
	overflowed atomic.Bool
}

// A Derived is a key and its place in the run. The zero value is no key.
type Derived struct {
	Key   string
	Order Order

	slot slot
}

// An Order says whether a key depends on the order of a run's writes. That happens when a run sends equal requests to
// different destinations, since the destination is no part of the key. If a run writes to server A and then to B, A
// gets ordinal 0 and B gets 1. A rerun that writes to B first swaps the keys, so neither server sees a duplicate.
type Order struct {
	// MattersIn is the innermost run that has made such writes, or nil.
	MattersIn *Deriver
	// Changed says that the order did change: an earlier run of the same Do sent the first of those writes to another
	// destination.
	Changed bool
}

// A Write is a call that needs a key.
type Write struct {
	Method  string
	Kind    Kind
	Subject []byte
	// Destination is a hash of the call's server and headers. It is no part of the key, since headers may
	// change from run to run.
	Destination uint64
}

// Derive returns the key for a call, or none once the run has made too many writes.
// docs/protocol.md specifies the result, which must never change.
func (d *Deriver) Derive(ctx context.Context, w Write) (Derived, error) {
	scope, err := ResolveScope(ctx, d.Parent.Scope)
	if err != nil {
		return Derived{}, err
	}
	var space [512]byte
	text := appendField(space[:0], "retrybudget/derived-key/1")
	text = appendField(text, scope)
	text = appendField(text, d.Parent.Key)
	text = appendField(text, d.Parent.Method)
	text = appendField(text, d.Parent.Fingerprint)
	text = appendField(text, w.Method)
	text = appendField(text, w.Kind)
	call := sha256.Sum256(appendField(text, w.Subject))

	p, ok := d.take(write{call, w.Destination})
	if !ok {
		return Derived{}, nil
	}
	sum := sha256.Sum256(binary.BigEndian.AppendUint64(append(space[:0], call[:]...), p.ordinal))
	return Derived{format(uuid.UUID(sum[:16]), 8), p.order, p.slot}, nil
}

// GiveBack frees the key of a call that was never sent. Otherwise this run's next try at the write would
// use key n+1, and a rerun would use key n, so the write would run twice.
func (d *Deriver) GiveBack(key Derived) { d.giveBack(key.slot) }

// FirstOverflow returns true only once, so that a run logs one line for all the keys that it lacks.
func (d *Deriver) FirstOverflow() bool { return !d.overflowed.Swap(true) }

// appendField prefixes the length, so that no two lists of fields give the same bytes.
func appendField[T ~string | ~[]byte](text []byte, field T) []byte {
	return append(binary.BigEndian.AppendUint64(text, uint64(len(field))), field...)
}

// Fingerprint returns the SHA-256 of a request's canonical encoding.
// It returns nil for a request that is not protobuf or cannot be encoded.
func Fingerprint(request any) []byte {
	m := message.Of(request)
	if m == nil {
		return nil
	}
	encoded, _, err := message.Encode(m)
	if err != nil {
		return nil
	}
	sum := sha256.Sum256(encoded)
	return sum[:]
}

// A Fingerprinter is a user's choice of what makes two requests the same.
type Fingerprinter func(context.Context, proto.Message) ([]byte, error)

// Sum hashes what f returns for a request. Its error is a status.
func (f Fingerprinter) Sum(ctx context.Context, request proto.Message) ([sha256.Size]byte, error) {
	chosen, err := f(ctx, request)
	return sha256.Sum256(chosen), FingerprintError(err)
}

// FingerprintError makes err Internal, unless it is nil or has a status.
func FingerprintError(err error) error {
	if _, isStatus := status.FromError(err); !isStatus {
		return status.Errorf(codes.Internal, "idempotency fingerprint: %v", err)
	}
	return err
}
