package message

import (
	"hash/maphash"
	"sync"

	"google.golang.org/protobuf/proto"
)

var (
	digestSeed = maphash.MakeSeed()
	scratch    = sync.Pool{New: func() any { return new([]byte) }}
)

// Digest returns a quick hash of a message, which holds only in this process. It is false if v is not protobuf
// or cannot be encoded.
func Digest(v any) (uint64, bool) {
	m := Of(v)
	if m == nil {
		return 0, false
	}
	buffer := scratch.Get().(*[]byte)
	defer scratch.Put(buffer)
	encoded, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend((*buffer)[:0], m)
	*buffer = encoded
	return maphash.Bytes(digestSeed, encoded), err == nil
}
