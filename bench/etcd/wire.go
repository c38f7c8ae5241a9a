//go:build unix

package main

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
)

// These encode and decode etcd's messages by hand, which spares this module etcd's own.

// firstField is all that is needed: each key and each nested request is field 1 of its message.
func firstField(value string) []byte {
	return protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), value)
}

func number(field protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), value)
}

func message(fields ...[]byte) *emptypb.Empty {
	m := new(emptypb.Empty)
	m.ProtoReflect().SetUnknown(slices.Concat(fields...))
	return m
}

// numbersAt returns the integers that a path of field numbers leads to in an encoded message.
func numbersAt(encoded []byte, path ...protowire.Number) (found []uint64) {
	for len(encoded) > 0 {
		field, _, length := protowire.ConsumeField(encoded)
		_, _, tagLength := protowire.ConsumeTag(encoded)
		switch value := encoded[tagLength:length]; {
		case field != path[0]:
		case len(path) == 1:
			n, _ := protowire.ConsumeVarint(value)
			found = append(found, n)
		default:
			inner, _ := protowire.ConsumeBytes(value)
			found = append(found, numbersAt(inner, path[1:]...)...)
		}
		encoded = encoded[length:]
	}
	return found
}
