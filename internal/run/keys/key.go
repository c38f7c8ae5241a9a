// Package keys makes, checks and derives idempotency keys.
//
// When a handler or a Do runs again, its writes must carry the same keys as before, or their servers could not
// recognize them as duplicates. So a write's key is derived: it is a hash of the key of the enclosing work (the
// [Parent]), of the write itself, and of an ordinal that tells identical writes apart. If a handler sends the same
// Charge twice, the two get ordinals 0 and 1, and so different keys. A rerun counts from 0 again, and gets the same
// two.
package keys

import (
	"context"
	"crypto/rand"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire"
)

const maxLength = 255

// A Choice is what a caller has said about a call's key. Value is the key for Given, and the name for Step.
type Choice struct {
	Mode  Mode
	Value string
}

// A Mode is a way to choose a call's key.
type Mode int

// The zero Mode leaves the choice to the method's Safety. The others are idempotency's call options.
const (
	Given Mode = iota + 1
	Fresh
	Step
)

// New returns a random UUID. It makes one allocation, where uuid.NewString makes two.
func New() string {
	var id uuid.UUID
	rand.Read(id[:])
	return format(id, 4)
}

func format(id uuid.UUID, version byte) string {
	id[6] = id[6]&0x0f | version<<4
	id[8] = id[8]&0x3f | 0x80
	return id.String()
}

// Check returns InvalidArgument for a bad key. The message never holds the key: errors get logged.
func Check(key string) error {
	if key == "" || len(key) > maxLength {
		return status.Errorf(codes.InvalidArgument, "%s must have 1 to %d characters, not %d", wire.Key, maxLength, len(key))
	}
	for i := range len(key) {
		if key[i] < ' ' || key[i] > '~' {
			return status.Errorf(codes.InvalidArgument, "%s must be printable ASCII, and byte %d is not", wire.Key, i+1)
		}
	}
	return nil
}

// CheckOutbound is Check for a key that we are about to send. HTTP/2 forbids a space at either end of a
// value, and grpc-js drops such a header, which would turn deduplication off unnoticed.
func CheckOutbound(key string) error {
	if strings.HasPrefix(key, " ") || strings.HasSuffix(key, " ") {
		return status.Errorf(codes.InvalidArgument, "%s must not begin or end with a space", wire.Key)
	}
	return Check(key)
}

// One returns the key among the values of the key header: "" for none, an error for a bad or repeated one.
func One(values []string) (string, error) {
	switch len(values) {
	case 0:
		return "", nil
	case 1:
		if err := Check(values[0]); err != nil {
			return "", err
		}
		return values[0], nil
	default:
		return "", status.Errorf(codes.InvalidArgument, "%s must have one value, not %d", wire.Key, len(values))
	}
}

// Inbound returns the key of the request being served, as One does.
func Inbound(ctx context.Context) (string, error) {
	return One(metadata.ValueFromIncomingContext(ctx, wire.Key))
}
