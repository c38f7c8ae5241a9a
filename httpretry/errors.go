package httpretry

import (
	"context"
	"errors"
	"io"
	"net"
	"regexp"

	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// This file keeps net/http's errors as their callers know them.

// A timeoutError is a limit of ours that has run out. It answers as context.DeadlineExceeded does.
type timeoutError string

const (
	errTimedOut timeoutError = "no response within the attempt's timeout"
	errIdle     timeoutError = "nothing more of the response's body came within IdleTimeout"
)

func (e timeoutError) Error() string   { return string(e) + ": " + context.DeadlineExceeded.Error() }
func (e timeoutError) Unwrap() error   { return context.DeadlineExceeded }
func (e timeoutError) Timeout() bool   { return true }
func (e timeoutError) Temporary() bool { return true }

// proxyIsDown matches the reason phrases of 502, 503 and 504. They are all that net/http reports of a failed CONNECT.
var proxyIsDown = regexp.MustCompile(`(?i)(^|: )(bad gateway|service (temporarily )?unavailable|gateway time[- ]?out)$`)

// classified marks the errors that mean a failure of the network here, though the classifier cannot know that.
func classified(err error, neverSent bool) error {
	broken := errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, io.ErrClosedPipe)
	if _, given := fault.Classification(err); !given && (broken || neverSent && proxyIsDown.MatchString(err.Error())) {
		return policy.Temporary(err)
	}
	return err
}

// A lastError holds a policy.Error, and has the text of the last attempt's error. Libraries such as connect-go
// recognise net/http's errors by their text.
type lastError struct {
	holds error
	text  string
}

func (e *lastError) Error() string { return e.text }
func (e *lastError) Unwrap() error { return e.holds }

// A lastNetError also answers as that error does when asked directly, as url.Error asks.
type lastNetError struct {
	*lastError
	last net.Error
}

func (e lastNetError) Timeout() bool   { return e.last.Timeout() }
func (e lastNetError) Temporary() bool { return e.last.Temporary() } //nolint:staticcheck // callers still ask

// forCaller returns the error of a call that ended with err. last is what the base transport returned to the last
// attempt, or nil if that does not explain why the call ended.
func forCaller(err, last error) error {
	if _, gaveUp := errors.AsType[*policy.Error](err); !gaveUp {
		return err
	}
	e := &lastError{holds: err, text: err.Error()}
	if last != nil {
		e.text = last.Error()
	} else if errors.Is(err, context.DeadlineExceeded) {
		last = errTimedOut
	}
	if ofNetwork, ok := last.(net.Error); ok { //nolint:errorlint // url.Error does not unwrap either
		return lastNetError{e, ofNetwork}
	}
	return e
}
