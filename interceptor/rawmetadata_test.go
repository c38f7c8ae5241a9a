package interceptor

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/metadata"
)

// This pins how grpc-go keeps metadata in a context, which is not part of its API.
func TestMetadataIsSeenWithoutACopy(t *testing.T) {
	incoming := func(name string) bool {
		return mayHaveRetrySignals(metadata.NewIncomingContext(t.Context(), metadata.MD{"user-agent": {"go"}, name: {"1"}}))
	}
	assert.False(t, incoming("authorization"))
	for _, name := range []string{"grpc-previous-rpc-attempts", "Retry-Upstream", "x-retry-attempt", "x-retry-attempty", "x-envoy-attempt-count"} {
		assert.True(t, incoming(name), name)
	}
	assert.False(t, hasOutgoingMetadata(t.Context()))
	assert.True(t, hasOutgoingMetadata(metadata.AppendToOutgoingContext(t.Context(), "a", "b")))
	assert.True(t, hasOutgoingMetadata(metadata.NewOutgoingContext(t.Context(), metadata.Pairs("a", "b"))))
}
