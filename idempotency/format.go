package idempotency

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"math"
	"slices"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// docs/stores.md specifies the format. A change needs a new number, and the old must still be read.
const (
	format       = 1
	checksumSize = 4

	kindReply, kindStatus, kindOmitted = 1, 2, 3
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	errCorrupt = unreplayable(codes.Internal, "its record is corrupt, or not laid out as this server expects")
	errOmitted = unreplayable(codes.FailedPrecondition, "its answer was not kept: it was over the size limit, or could not be encoded")
)

func unreplayable(code codes.Code, why string, args ...any) error {
	return status.Errorf(code, "this idempotency key has been used and the request is not run again, but "+why, args...)
}

// encode cannot fail: for an answer that cannot be kept it returns a result that says so.
func (a answer) encode(limit int) []byte {
	kind, code, text, payload := a.parts()
	size := proto.Size(payload)
	if kind != kindOmitted && size <= limit {
		b := append(make([]byte, 0, len(text)+size+32), format, kind)
		b = appendField(binary.AppendUvarint(b, uint64(code)), text)
		b = appendMetadata(appendMetadata(b, a.header), a.trailer)
		b, err := proto.MarshalOptions{}.MarshalAppend(b, payload)
		if err == nil && len(b)+checksumSize <= limit {
			return seal(b)
		}
	}
	return seal([]byte{format, kindOmitted})
}

func (a answer) parts() (kind byte, code codes.Code, text string, payload proto.Message) {
	if a.err != nil {
		// The status message stands apart, since protobuf refuses one that is not UTF-8.
		st := fault.Status(a.err)
		return kindStatus, st.Code(), st.Message(), &spb.Status{Details: st.Proto().GetDetails()}
	}
	if a.reply == nil {
		return kindReply, codes.OK, "", nil
	}
	if reply := message.Of(a.reply); reply != nil {
		return kindReply, codes.OK, string(proto.MessageName(reply)), reply
	}
	return kindOmitted, codes.OK, "", nil
}

func seal(b []byte) []byte { return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli)) }

func appendField(b []byte, field string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(field))), field...)
}

func appendMetadata(b []byte, md metadata.MD) []byte {
	b = binary.AppendUvarint(b, uint64(len(md)))
	if len(md) == 0 {
		return b
	}
	for _, name := range slices.Sorted(maps.Keys(md)) {
		b = binary.AppendUvarint(appendField(b, name), uint64(len(md[name])))
		for _, value := range md[name] {
			b = appendField(b, value)
		}
	}
	return b
}

// decode is decodeAnswer for the call's method. The replies of a service from gogo are in no registry,
// so those are replayed as the bytes that were stored.
func (c *keyedRequest) decode(b []byte) (answer, error) {
	a, err := decodeAnswer(b)
	if _, encoded := a.reply.(*message.Encoded); encoded && (message.IsOlder(c.request) || descriptor.Method(c.method) == nil) {
		return a, nil
	}
	return a, err
}

// decodeAnswer's error is fit to send. It holds nothing of the record but its format or its type.
func decodeAnswer(b []byte) (a answer, err error) {
	if len(b) > 0 && b[0] > format {
		return a, unreplayable(codes.Internal, "its record has format %d, and this server reads only up to %d", b[0], format)
	}
	end := len(b) - checksumSize
	if end < 2 || b[0] != format || binary.BigEndian.Uint32(b[end:]) != crc32.Checksum(b[:end], castagnoli) {
		return a, errCorrupt
	}
	kind, r := b[1], reader{rest: b[2:end]}
	if kind == kindOmitted {
		return a, errOmitted
	}
	code, text := r.number(), r.field()
	a.header, a.trailer = r.metadata(), r.metadata()

	switch {
	case r.failed:
		return a, errCorrupt
	case kind == kindReply && code == 0:
		a.reply, err = decodeReply(text, r.rest)
		return a, err
	case kind == kindStatus && code != 0 && code <= math.MaxUint32:
		st := new(spb.Status)
		if proto.Unmarshal(r.rest, st) != nil {
			return a, errCorrupt
		}
		st.Code, st.Message = int32(code), text
		a.err = status.ErrorProto(st)
		return a, nil
	default:
		return a, errCorrupt
	}
}

// decodeReply returns a *message.Encoded beside its error if the type is not registered.
func decodeReply(name string, payload []byte) (any, error) {
	if name == "" {
		return nil, nil
	}
	messageType, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(name))
	if err != nil {
		return message.FromEncoding(payload), unreplayable(codes.Internal, "its reply is a %q, which this server does not know", name)
	}
	reply := messageType.New().Interface()
	if proto.Unmarshal(payload, reply) != nil {
		return nil, errCorrupt
	}
	return message.Unwrap(reply), nil
}

// A reader gives zero values once it has failed.
type reader struct {
	rest   []byte
	failed bool
}

func (r *reader) number() uint64 {
	n, size := binary.Uvarint(r.rest)
	if size <= 0 {
		*r = reader{failed: true}
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

// count reads a number of things that take a byte or more each.
func (r *reader) count() int {
	n := r.number()
	if n > uint64(len(r.rest)) {
		*r = reader{failed: true}
		return 0
	}
	return int(n)
}

func (r *reader) field() string {
	n := r.count()
	field := string(r.rest[:n])
	r.rest = r.rest[n:]
	return field
}

func (r *reader) metadata() (md metadata.MD) {
	for range r.count() {
		if md == nil {
			md = make(metadata.MD)
		}
		name := r.field()
		for range r.count() {
			md[name] = append(md[name], r.field())
		}
	}
	return md
}
