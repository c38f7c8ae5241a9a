package analyzer

import (
	"go/constant"
	"go/token"
	"net/http"
)

// A kind is what a trace knows about a value.
type kind uint8

const (
	unknown     kind = iota
	null             // It is nil.
	number           // It is the integer n, or a bool as 0 or 1.
	statusCode       // It is n, the gRPC code or HTTP status of the attempt.
	failureCode      // It is a number inside the error of a failed attempt. It may be an HTTP status.
	reply            // It is the reply or the stream of a gRPC call, and not nil.
	response         // It is an HTTP response, or a gRPC status, whose code is n.

	failure      // It is the attempt's error, whose gRPC code is n.
	maybeFailure // It is made from the attempt's error, or is that error on some paths. It may be nil.
	otherError   // It is some other error, and not nil.
	finalError   // It is an error that nobody would retry, such as ErrNotFound or a permanent one.
	endOfStream  // It is io.EOF.
)

type value struct {
	kind   kind
	n      int64
	marked bool // The error has been through RetryableError.
}

func boolean(b bool) value {
	if b {
		return value{kind: number, n: 1}
	}
	return value{kind: number}
}

func (v value) isFailure() bool { return v.kind == failure || v.kind == maybeFailure }
func (v value) isNumeric() bool { return v.kind == number || v.kind == statusCode }

func (v value) isNotNil() bool {
	return v.kind == reply || v.kind == response || v.kind == failure || v.kind == otherError || v.kind == finalError || v.kind == endOfStream
}

// isHealthy says whether v is the code or the response of an attempt that went well.
func (v value) isHealthy() bool {
	return (v.kind == statusCode || v.kind == response) && (v.n == 0 || (v.n >= http.StatusOK && v.n < http.StatusMultipleChoices))
}

// meet returns what is known about a value that is a on one path and b on another.
func meet(a, b value) value {
	switch {
	case a == b:
		return a
	case a.isFailure() || b.isFailure():
		return value{kind: maybeFailure, marked: (a.isFailure() && a.marked) || (b.isFailure() && b.marked)}
	}
	return value{}
}

// operate applies a binary operator. It does no sums, so a loop's counter is never known, and a
// trace takes no account of how many attempts are left.
func operate(op token.Token, x, y value) value {
	switch op {
	case token.QUO: // As in resp.StatusCode/100 == 5.
		if x.kind == statusCode && y.kind == number && y.n != 0 {
			return value{kind: number, n: x.n / y.n}
		}
	case token.EQL, token.NEQ, token.LSS, token.LEQ, token.GTR, token.GEQ:
		if x.isNumeric() && y.isNumeric() {
			return boolean(constant.Compare(constant.MakeInt64(x.n), op, constant.MakeInt64(y.n)))
		}
		if same, known := equal(x, y); known {
			return boolean(same == (op == token.EQL))
		}
	default:
	}
	return value{}
}

// equal compares two errors, pointers or codes.
func equal(x, y value) (same, known bool) {
	if x.kind > y.kind {
		x, y = y, x
	}
	switch {
	case x.kind == y.kind && (x.kind == null || x.kind == endOfStream):
		return true, true
	case x.kind == null && y.isNotNil(),
		x.isFailure() && y.kind == finalError,
		x.kind == number && y.kind == failureCode && isFinalStatus(x.n),
		y.kind == endOfStream && (x.kind == otherError || x.kind == finalError):
		return false, true
	}
	return false, false
}
