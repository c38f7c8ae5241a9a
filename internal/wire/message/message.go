// Package message treats alike every kind of protobuf message that grpc-go accepts: today's, and the
// older ones from gogo and from protobuf before 1.4.
package message

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// Of returns v as a message that shares v's memory, or nil if v is not protobuf.
func Of(v any) proto.Message {
	switch v := v.(type) {
	case proto.Message:
		return v
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(v)
	default:
		return nil
	}
}

// Unwrap undoes Of. Codecs and interceptors expect the generated type, not an adapter around it.
func Unwrap(m proto.Message) protoadapt.MessageV1 { return protoadapt.MessageV1Of(m) }

// IsOlder reports whether m is an adapter around an older kind of message.
func IsOlder(m proto.Message) bool {
	_, modern := Unwrap(m).(proto.Message)
	return !modern
}

// Encoded is a message that is known only by its encoding. gRPC sends those bytes as they are.
type Encoded struct{ bytes []byte }

// FromEncoding returns the message that encodes to b.
func FromEncoding(b []byte) *Encoded { return &Encoded{b} }

// Marshal is how gogo and protobuf ask a message to encode itself.
func (e *Encoded) Marshal() ([]byte, error) { return e.bytes, nil }

// Reset empties the message.
func (e *Encoded) Reset() { e.bytes = nil }

func (e *Encoded) String() string { return "an encoded message" }

// ProtoMessage marks the type as a message.
func (*Encoded) ProtoMessage() {}
