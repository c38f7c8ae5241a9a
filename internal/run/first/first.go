// Package first lets the engine send a call's first attempt without policy's state machine.
//
// Nearly all calls succeed at once, and the state for their retries would be built for nothing. So the engine asks
// policy only for an [Attempt]. If that fails, policy builds the state machine as it would have been, and the call
// goes on from there.
//
// Only our own engine may do this, so policy does not export it. It leaves its functions in [Way] instead.
package first

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// An Attempt is all that policy needs to remember about a call until its first attempt has failed.
type Attempt struct {
	Run   *layer.Run
	Start time.Time
	// Allowed is how long the attempt may take.
	Allowed time.Duration
	// Mark is the outage gate's, from when the call began.
	Mark pause.Mark
	// Established and Responded say that the state machine's methods of those names would have been called.
	Established, Responded bool
}

// Notes are what the engine tells a state machine beyond what any driver can.
type Notes struct {
	// Store is the acknowledgement in the answer that is about to be reported, or "".
	Store string

	// The rest is for an observed call. Earlier counts the attempts that other layers made before the latest one, and
	// Began is how long after the call's start that one began. IsOuterRetry says that the call is itself such a retry.
	Earlier      int
	Began        time.Duration
	IsOuterRetry bool
	// Idle is how much of a stream's time until its first response was not spent waiting for the server.
	Idle time.Duration
}

// Way is set by package policy as it is initialised, and has the methods of the engine's inPolicy. Those take
// policy's own types, which this package cannot name, since policy imports it.
var Way any
