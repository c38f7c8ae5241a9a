package wire

import (
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Pushback is what the layer beneath said about retrying. The zero value says nothing.
type Pushback struct {
	// Stop forbids a retry.
	Stop bool
	// Spent is the number of attempts made beneath by a layer that ran out of time.
	Spent int
	// Hint is the shortest wait before a retry. It counts only if Hinted, since zero is a hint too.
	Hint   time.Duration
	Hinted bool
	// RetriesFailing says that the retries which reach this one server are failing.
	RetriesFailing bool
}

// After returns a hint of d.
func After(d time.Duration) Pushback { return Pushback{Hint: max(d, 0), Hinted: true} }

// Merge returns the stricter of p and q in every respect.
func (p Pushback) Merge(q Pushback) Pushback {
	return Pushback{
		Stop:   p.Stop || q.Stop,
		Spent:  max(p.Spent, q.Spent),
		Hint:   max(p.Hint, q.Hint),
		Hinted: p.Hinted || q.Hinted,

		RetriesFailing: p.RetriesFailing || q.RetriesFailing,
	}
}

// FromMetadata reads the pushback in one block of headers or trailers.
func FromMetadata(md metadata.MD, now time.Time) Pushback {
	p := FromPushbackMs(md[PushbackMs], md[Spent]).Merge(FromRetryAfter(md[RetryAfter], now))
	stalled := IsStallRefusal(md)
	p.Stop = p.Stop && !stalled || slices.Contains(md[Rerun], RerunNever)
	p.RetriesFailing = stalled || slices.Contains(md[RetriesFailing], Yes)
	return p
}

// IsStallRefusal reports whether the only stop in md is that of a stalled server, which speaks for one replica.
func IsStallRefusal(md metadata.MD) bool {
	return slices.Equal(md[Stalled], []string{Yes}) && slices.Equal(md[PushbackMs], []string{DoNotRetry})
}

// WorthSending reports whether an answer with this code should carry pushback. asked is what the handler's
// error says. A final code carries it only at the handler's wish.
func WorthSending(code codes.Code, asked Pushback) bool {
	return !IsFinal(code) || asked.Stop || asked.Hinted
}

// IsFinal reports whether a code, such as NotFound, is the application's definite answer to a request. Clients do not
// retry such an answer by default. Adding a stop signal to it would only make a plain grpc-go client count it as a
// failure in its retry throttle.
func IsFinal(code codes.Code) bool {
	switch code {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.OutOfRange,
		codes.PermissionDenied, codes.Unauthenticated, codes.Unimplemented:
		return true
	default:
		return false
	}
}

// FromPushbackMs reads the values of PushbackMs and Spent.
func FromPushbackMs(values, spent []string) Pushback {
	if len(values) == 0 {
		return Pushback{}
	}
	ms, err := strconv.ParseInt(values[0], 10, 32)
	if err != nil || len(values) > 1 {
		return Pushback{Stop: true}
	}
	if ms >= 0 {
		return After(time.Duration(ms) * time.Millisecond)
	}
	if len(spent) == 1 {
		if n, err := strconv.ParseInt(spent[0], 10, 16); err == nil && n > 0 {
			return Pushback{Spent: int(n)}
		}
	}
	return Pushback{Stop: true}
}

// ParseWait reads a number such as 2 or 1.5, in a unit that time.ParseDuration knows.
func ParseWait(text, unit string) (time.Duration, bool) {
	text = strings.TrimSpace(text)
	if digits := strings.Replace(text, ".", "", 1); digits == "" || strings.Trim(digits, "0123456789") != "" {
		return 0, false
	}
	wait, err := time.ParseDuration(text + unit)
	if err != nil {
		return math.MaxInt64, true // The only error left is a number out of range.
	}
	return wait, true
}

// FromRetryAfter reads Retry-After values: seconds, or an HTTP date that is still to come.
func FromRetryAfter(values []string, now time.Time) Pushback {
	var p Pushback
	for _, v := range values {
		if wait, ok := ParseWait(v, "s"); ok {
			p = p.Merge(After(wait))
		} else if date, err := http.ParseTime(strings.TrimSpace(v)); err == nil && date.After(now) {
			p = p.Merge(After(date.Sub(now)))
		}
	}
	return p
}

// FromStatus reads google.rpc.RetryInfo.
func FromStatus(st *status.Status) Pushback {
	var p Pushback
	for _, detail := range st.Proto().GetDetails() {
		var info errdetails.RetryInfo
		if detail.UnmarshalTo(&info) != nil || info.GetRetryDelay() == nil {
			continue
		}
		if d := info.GetRetryDelay().AsDuration(); d >= 0 {
			p = p.Merge(After(d))
		}
	}
	return p
}

// WithRetryInfo returns st with one RetryInfo, of d, in place of any that it had.
func WithRetryInfo(st *status.Status, d time.Duration) *status.Status {
	info := &errdetails.RetryInfo{RetryDelay: durationpb.New(d)}
	packed, err := anypb.New(info)
	if err != nil || st == nil {
		return st
	}
	p := st.Proto()
	details := p.GetDetails()[:0]
	for _, detail := range p.GetDetails() {
		if !detail.MessageIs(info) {
			details = append(details, detail)
		}
	}
	details = append(details, packed)
	p.Details = details
	return status.FromProto(p)
}

// FormatHint writes d as a PushbackMs value. It rounds up, so that no hint is shortened.
func FormatHint(d time.Duration) string {
	d = min(max(d, 0), math.MaxInt32*time.Millisecond)
	return strconv.FormatInt((d + time.Millisecond - 1).Milliseconds(), 10)
}
