package interceptor

import (
	"reflect"

	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// A replyTarget is the value that a caller wants a reply decoded into.
type replyTarget struct {
	given any
	// message is given as a protobuf message, or nil if it is none.
	message proto.Message
	// restore puts back what any other reply held at first. It is nil if that was its zero value.
	restore func()
}

func newReplyTarget(reply any) replyTarget {
	r := replyTarget{given: reply}
	if m := message.Of(reply); m != nil && m.ProtoReflect().IsValid() {
		r.message = m
	} else if value := r.pointee(); value.IsValid() && !value.IsZero() {
		r.restore = snapshot(value, snapshotDepth)
	}
	return r
}

// reset undoes what a failed attempt decoded into the reply, which some codecs would merge with the next.
func (r replyTarget) reset() {
	switch value := r.pointee(); {
	case r.message != nil:
		proto.Reset(r.message)
	case r.restore != nil:
		r.restore()
	case value.IsValid():
		value.SetZero()
	}
}

// pointee returns the zero Value unless the reply is a pointer that is not nil.
func (r replyTarget) pointee() reflect.Value {
	if pointer := reflect.ValueOf(r.given); pointer.Kind() == reflect.Pointer {
		return pointer.Elem()
	}
	return reflect.Value{}
}

// snapshotDepth ends the walk through a reply that points to itself.
const snapshotDepth = 8

// snapshot returns a function that gives v its present contents again. A codec such as JSON decodes into the
// maps and pointers that it finds, so copying v alone would not do.
func snapshot(v reflect.Value, depth int) (restore func()) {
	if depth == 0 || !v.IsValid() || !v.CanInterface() {
		return func() {}
	}
	saved := reflect.New(v.Type()).Elem()
	saved.Set(v)
	var parts []func()
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		parts = append(parts, snapshot(v.Elem(), depth-1))
	case reflect.Struct:
		for _, field := range v.Fields() {
			parts = append(parts, snapshot(field, depth-1))
		}
	case reflect.Map:
		parts = append(parts, saved.Clear)
		for key, value := range saved.Seq2() {
			parts = append(parts, func() { saved.SetMapIndex(key, value) })
		}
	default:
	}
	return func() {
		if v.CanSet() {
			v.Set(saved)
		}
		for _, restore := range parts {
			restore()
		}
	}
}
