package wire

import (
	"math"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

var now = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

func TestFromMetadata(t *testing.T) {
	soon, stop := now.Add(3*time.Second), Pushback{Stop: true}
	for _, c := range []struct {
		pairs []string
		want  Pushback
	}{
		{nil, Pushback{}},
		{[]string{PushbackMs, "0"}, After(0)},
		{[]string{PushbackMs, "2"}, After(2 * time.Millisecond)},
		{[]string{PushbackMs, "2147483647"}, After(math.MaxInt32 * time.Millisecond)},
		{[]string{PushbackMs, "2147483648"}, stop},
		{[]string{PushbackMs, "-1"}, stop},
		{[]string{PushbackMs, ""}, stop},
		{[]string{PushbackMs, "1.5"}, stop},
		{[]string{PushbackMs, "5", PushbackMs, "5"}, stop},
		{[]string{PushbackMs, "-1", Spent, "2"}, Pushback{Spent: 2}},
		{[]string{PushbackMs, "-1", Spent, "0"}, stop},
		{[]string{PushbackMs, "-1", Spent, "two"}, stop},
		{[]string{PushbackMs, "-1", Spent, "32768"}, stop},
		{[]string{PushbackMs, "-1", Spent, "2", Spent, "2"}, stop},
		{[]string{Spent, "2"}, Pushback{}},
		{[]string{RetryAfter, " 2 "}, After(2 * time.Second)},
		{[]string{RetryAfter, "2", RetryAfter, "7", PushbackMs, "3000"}, After(7 * time.Second)},
		{[]string{RetryAfter, "123456789012345678901234567890"}, After(math.MaxInt64)},
		{[]string{RetryAfter, soon.Format(http.TimeFormat)}, After(3 * time.Second)},
		{[]string{RetryAfter, "Sunday, 01-Mar-26 12:00:03 GMT"}, After(3 * time.Second)},
		{[]string{RetryAfter, soon.Format(time.ANSIC)}, After(3 * time.Second)},
		{[]string{RetryAfter, now.Add(-time.Hour).Format(http.TimeFormat)}, Pushback{}},
		{[]string{RetryAfter, "-2"}, Pushback{}},
		{[]string{RetryAfter, "soon"}, Pushback{}},
	} {
		assert.Equal(t, c.want, FromMetadata(metadata.Pairs(c.pairs...), now), "%q", c.pairs)
	}
}

func TestFormatHintNeverShortens(t *testing.T) {
	for d, want := range map[time.Duration]string{
		-time.Second: "0", 0: "0", 1: "1", time.Millisecond: "1", time.Millisecond + 1: "2", math.MaxInt64: "2147483647",
	} {
		assert.Equal(t, want, FormatHint(d))
	}
}

func TestWithRetryInfoKeepsOtherDetails(t *testing.T) {
	st, err := status.New(codes.Unavailable, "busy").WithDetails(&errdetails.ErrorInfo{Reason: "BUSY"})
	require.NoError(t, err)
	st = WithRetryInfo(WithRetryInfo(st, time.Hour), time.Second)
	assert.Len(t, st.Details(), 2)
	assert.Equal(t, After(time.Second), FromStatus(st))
}

func FuzzPushback(f *testing.F) {
	f.Add("250", "", "2", []byte{0x0a, 0x02, 0x08, 0x03})
	f.Add("-1", "2", "Sun, 01 Mar 2026 12:00:03 GMT", []byte{})
	f.Add("9223372036854775807", "-3", "999999999999999999999999999999", []byte{0x0a, 0xff})
	f.Fuzz(func(t *testing.T, ms, spent, retryAfter string, info []byte) {
		fromHeaders := FromMetadata(metadata.Pairs(PushbackMs, ms, Spent, spent, RetryAfter, retryAfter), now)
		p := fromHeaders.Merge(FromStatus(status.FromProto(&spb.Status{
			Code: int32(codes.Unavailable), Details: []*anypb.Any{{TypeUrl: "type.googleapis.com/google.rpc.RetryInfo", Value: info}},
		})))

		require.GreaterOrEqual(t, p.Hint, time.Duration(0))
		require.True(t, p.Hinted || p.Hint == 0)
		require.True(t, p.Spent >= 0 && p.Spent <= math.MaxInt16)
		if n, err := strconv.ParseInt(ms, 10, 32); err == nil && n >= 0 {
			require.False(t, p.Stop)
			require.GreaterOrEqual(t, p.Hint.Milliseconds(), n)
		} else {
			require.True(t, p.Stop || p.Spent > 0, "a pushback that is no wait allows no plain retry")
		}
		if seconds, err := strconv.ParseUint(retryAfter, 10, 64); err == nil {
			require.GreaterOrEqual(t, p.Hint, time.Duration(min(seconds, math.MaxUint32))*time.Second)
		}
	})
}
