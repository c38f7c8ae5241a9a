package message

import (
	"bytes"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
)

// Each level of Any is decoded and encoded once more, so these bound what a hostile request can cost.
// Whatever lies deeper is left as it is.
const (
	maxAnyDepth     = 8
	maxMessageDepth = 100
)

var (
	deterministic = proto.MarshalOptions{Deterministic: true, AllowPartial: true}
	decoder       = proto.UnmarshalOptions{RecursionLimit: maxMessageDepth, AllowPartial: true}
)

// Encode returns two encodings of m. Equal messages have the same canonical one.
//
// plain is protobuf's deterministic encoding. That sorts m's maps, but not a map inside an Any, which is
// only bytes to it, nor one in a message that encodes itself. canonical differs from plain only where
// such a map has several entries, because stored records and derived keys hold hashes of plain.
func Encode(m proto.Message) (canonical, plain []byte, err error) {
	plain, err = proto.MarshalOptions{Deterministic: true}.Marshal(m)
	older := IsOlder(m)
	// The type URL of every Any has a slash.
	if err != nil || !older && !bytes.ContainsRune(plain, '/') {
		return plain, plain, err
	}
	messageType := m.ProtoReflect().Type()
	if older {
		messageType = dynamicpb.NewMessageType(messageType.Descriptor())
	}
	if sorted := sortMaps(plain, messageType, maxAnyDepth); sorted != nil {
		return sorted, plain, nil
	}
	return plain, plain, nil
}

// sortMaps encodes a message again with its maps in order. It returns nil if no map has several entries,
// or if the message cannot be decoded.
func sortMaps(encoded []byte, messageType protoreflect.MessageType, anyDepth int) []byte {
	m := messageType.New()
	if decoder.Unmarshal(encoded, m.Interface()) != nil || !sortAnys(m, anyDepth) {
		return nil
	}
	sorted, _ := deterministic.Marshal(m.Interface()) // What was just decoded can be encoded.
	return sorted
}

// sortAnys applies sortMaps to each Any in m, and reports whether m holds a map of several entries.
func sortAnys(m protoreflect.Message, anyDepth int) (found bool) {
	if m.Descriptor().FullName() == "google.protobuf.Any" {
		return sortAny(m, anyDepth)
	}
	visit := func(v protoreflect.Value) bool {
		if inner, ok := v.Interface().(protoreflect.Message); ok && sortAnys(inner, anyDepth) {
			found = true
		}
		return true
	}
	m.Range(func(field protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		switch {
		case field.Message() == nil:
		case field.IsMap():
			found = found || v.Map().Len() > 1
			v.Map().Range(func(_ protoreflect.MapKey, v protoreflect.Value) bool { return visit(v) })
		case field.IsList():
			for i := range v.List().Len() {
				visit(v.List().Get(i))
			}
		default:
			visit(v)
		}
		return true
	})
	return found
}

func sortAny(m protoreflect.Message, anyDepth int) bool {
	url, value := m.Descriptor().Fields().ByNumber(1), m.Descriptor().Fields().ByNumber(2)
	if anyDepth == 0 || url == nil || value == nil {
		return false
	}
	packedType, err := protoregistry.GlobalTypes.FindMessageByURL(m.Get(url).String())
	if err != nil {
		return false
	}
	sorted := sortMaps(m.Get(value).Bytes(), packedType, anyDepth-1)
	if sorted != nil {
		m.Set(value, protoreflect.ValueOfBytes(sorted))
	}
	return sorted != nil
}
