package interceptor

import (
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/retrybudget/retrybudget/internal/wire/message"
	"github.com/retrybudget/retrybudget/policy"
)

// messageOverhead is about what a copy costs beyond its encoding. Without it empty messages would be free.
const messageOverhead = 96

// A replayBuffer holds copies of what a stream has sent. The stream's mu guards it.
type replayBuffer struct {
	limit, clientLimit int
	client             *atomic.Int64

	messages []keptMessage
	bytes    int
	// sent is how many of the messages a replay has taken.
	sent int
}

// An encodedMessage is a copy of a message. A decoded one can take many times the memory of its encoding.
// The zero value holds none.
type encodedMessage struct {
	bytes []byte
	kind  protoreflect.MessageType
}

// set makes e a copy of m, and reuses its memory.
func (e *encodedMessage) set(m proto.Message) (err error) {
	if e.bytes, err = (proto.MarshalOptions{AllowPartial: true}).MarshalAppend(e.bytes[:0], m); err == nil {
		e.kind = m.ProtoReflect().Type()
	}
	return err
}

// decode returns a new copy, which its user may change.
func (e encodedMessage) decode() (proto.Message, error) {
	m := e.kind.New().Interface()
	return m, proto.UnmarshalOptions{AllowPartial: true}.Unmarshal(e.bytes, m)
}

type keptMessage struct {
	encodedMessage
	// size is what it counts as against the caps.
	size int
}

// toSend returns the message in the type that the caller sent, which an inner interceptor or a codec expects.
func (k keptMessage) toSend() (any, error) {
	m, err := k.decode()
	// An older message encodes itself, and might decode as nothing.
	if err != nil || message.IsOlder(m) && len(k.bytes) > 0 && proto.Size(m) == 0 {
		return nil, status.Errorf(codes.Internal, "a %T cannot be decoded from its own encoding, so the stream cannot be sent again", message.Unwrap(m))
	}
	return message.Unwrap(m), nil
}

// keep adds a copy of m, since callers reuse messages, or says why it cannot.
func (b *replayBuffer) keep(m any) (refusal policy.Reason) {
	original := message.Of(m)
	if original == nil {
		return policy.ReasonUncopyable
	}
	size := proto.Size(original) + messageOverhead
	if size > b.limit-b.bytes {
		return policy.ReasonBufferFull
	}
	kept := keptMessage{size: size}
	if kept.set(original) != nil {
		return policy.ReasonUncopyable
	}
	if b.client.Add(int64(size)) > int64(b.clientLimit) {
		b.client.Add(-int64(size))
		return policy.ReasonBufferFull
	}
	b.bytes += size
	b.messages = append(b.messages, kept)
	return ""
}

// restart makes a resumed request the only message. It does not count, since the stream holds it anyway.
func (b *replayBuffer) restart(request encodedMessage) {
	b.free()
	b.messages = []keptMessage{{encodedMessage: request}}
}

func (b *replayBuffer) empty() bool { return len(b.messages) == 0 }

func (b *replayBuffer) rewind() { b.sent = 0 }

// next returns the next message to replay, if there is one.
func (b *replayBuffer) next() (keptMessage, bool) {
	if b.sent == len(b.messages) {
		return keptMessage{}, false
	}
	b.sent++
	return b.messages[b.sent-1], true
}

// freeSent drops the messages that the replay has taken.
func (b *replayBuffer) freeSent() {
	freed := 0
	for _, kept := range b.messages[:b.sent] {
		freed += kept.size
	}
	b.bytes -= freed
	b.client.Add(-int64(freed))
	clear(b.messages[:b.sent])
	if b.messages, b.sent = b.messages[b.sent:], 0; b.empty() {
		b.messages = nil
	}
}

func (b *replayBuffer) free() {
	b.sent = len(b.messages)
	b.freeSent()
}
