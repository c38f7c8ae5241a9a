package policy

import (
	"errors"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"syscall"
)

// This file says which errors of the network are retryable.

var transientErrors = []error{
	io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.ECONNREFUSED, syscall.ECONNABORTED,
	syscall.EPIPE, syscall.EHOSTUNREACH, syscall.ENETUNREACH,

	// Windows never returns the numbers that package syscall has for those names, and has these instead.
	syscall.Errno(10051), // WSAENETUNREACH
	syscall.Errno(10052), // WSAENETRESET
	syscall.Errno(10053), // WSAECONNABORTED
	syscall.Errno(10054), // WSAECONNRESET
	syscall.Errno(10061), // WSAECONNREFUSED
	syscall.Errno(10065), // WSAEHOSTUNREACH
	syscall.Errno(1225),  // ERROR_CONNECTION_REFUSED
	syscall.Errno(1231),  // ERROR_NETWORK_UNREACHABLE
	syscall.Errno(1232),  // ERROR_HOST_UNREACHABLE
	syscall.Errno(1236),  // ERROR_CONNECTION_ABORTED
	// This is ERROR_NETNAME_DELETED, a reset. Linux and macOS use the number for a host that is off the network.
	syscall.Errno(64),
}

// brokenTexts begin net/http's errors for a stream or a connection that broke. It exports no type or value for them.
var brokenTexts = []string{
	"stream error: stream ID ", "http2: server sent GOAWAY", "http2: Transport received ", "http2: Transport: cannot retry err ",
	"http2: client conn", "http: server closed idle connection",
}

func retryableNetwork(err error) bool {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return dns.IsTemporary || dns.IsTimeout
	}
	// net/http reports a connection that closed before the answer as a plain EOF.
	if e, ok := errors.AsType[*url.Error](err); ok && errors.Is(e, io.EOF) {
		return true
	}
	return timeout(err) || brokenHTTP(err) || slices.ContainsFunc(transientErrors, func(target error) bool { return errors.Is(err, target) })
}

// brokenHTTP looks at the start of each wrapped error's text, since the rest may quote a URL or a server.
func brokenHTTP(err error) bool {
	if err == nil {
		return false
	}
	if text := err.Error(); slices.ContainsFunc(brokenTexts, func(start string) bool { return strings.HasPrefix(text, start) }) {
		return !strings.Contains(text, "HTTP_1_1_REQUIRED") && !strings.Contains(text, "INADEQUATE_SECURITY")
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return slices.ContainsFunc(joined.Unwrap(), brokenHTTP)
	}
	return brokenHTTP(errors.Unwrap(err))
}

func timeout(err error) bool {
	e, ok := errors.AsType[net.Error](err)
	return ok && e.Timeout()
}
