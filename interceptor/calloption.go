package interceptor

import (
	"cmp"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/keyopt"
)

// NoRetry gives the call one attempt. Its timeouts and its key stay.
func NoRetry() grpc.CallOption { return MaxAttempts(1) }

// MaxAttempts lowers the call's attempts to n. Like [Total] and [AttemptTimeout] it never raises the
// budget; the log warns once of a call that tries. A value that is not positive fails the call with
// InvalidArgument.
func MaxAttempts(n int) grpc.CallOption { return attemptsOption{n: n} }

// Total lowers the time for the whole call to d.
func Total(d time.Duration) grpc.CallOption { return totalOption{d: d} }

// AttemptTimeout lowers the time for each attempt to d.
func AttemptTimeout(d time.Duration) grpc.CallOption { return timeoutOption{d: d} }

type attemptsOption struct {
	grpc.EmptyCallOption
	n int
}

type totalOption struct {
	grpc.EmptyCallOption
	d time.Duration
}

type timeoutOption struct {
	grpc.EmptyCallOption
	d time.Duration
}

// callOptions is what the caller's options say to this package.
type callOptions struct {
	resume     *resumeOption
	deliveries deliveries
	// failFast is an explicit WaitForReady(false).
	failFast    bool
	customCodec bool
	wantsHeader bool
}

// read fills in o, and the parts of req that options decide. It reads them all, even after an error.
func (o *callOptions) read(opts []grpc.CallOption, req *engine.Request) (firstErr error) {
	for _, opt := range opts {
		var err error
		switch opt := opt.(type) {
		case attemptsOption:
			err = applyLimit("MaxAttempts", &req.MaxAttempts, opt.n)
		case totalOption:
			err = applyLimit("Total", &req.Total, opt.d)
		case timeoutOption:
			err = applyLimit("AttemptTimeout", &req.AttemptTimeout, opt.d)
		case keyopt.Option:
			req.KeyChoice = opt.Choice
		case *resumeOption:
			if o.resume = opt; opt.next == nil {
				err = status.Error(codes.InvalidArgument, "call option Resume needs a function")
			}
		case deliveryOption:
			if opt.delivery == nil {
				err = status.Error(codes.InvalidArgument, "call option RecordDelivery needs a Delivery")
			} else {
				o.deliveries = append(o.deliveries, opt.delivery)
			}
		case grpc.HeaderCallOption:
			o.wantsHeader = true
		case grpc.PerRPCCredsCallOption:
			req.OwnCredentials = true
		case grpc.FailFastCallOption:
			o.failFast = opt.FailFast
		case grpc.ForceCodecCallOption, grpc.ForceCodecV2CallOption, grpc.CustomCodecCallOption, grpc.ContentSubtypeCallOption:
			o.customCodec = true
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return firstErr
}

func applyLimit[T int | time.Duration](name string, limit *T, asked T) error {
	if asked <= 0 {
		return status.Errorf(codes.InvalidArgument, "call option %s must be positive, not %v", name, asked)
	}
	if *limit == 0 || asked < *limit {
		*limit = asked
	}
	return nil
}

// appendForwarded appends the options that each attempt takes over from the call.
func appendForwarded(to, opts []grpc.CallOption) []grpc.CallOption {
	for _, opt := range opts {
		switch opt.(type) {
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption,
			attemptsOption, totalOption, timeoutOption, keyopt.Option, *resumeOption, deliveryOption:
		default:
			to = append(to, opt)
		}
	}
	return to
}

// received is what an attempt got besides messages and its status.
type received struct {
	header, trailer metadata.MD
	peer            peer.Peer
}

// noPeer is the address that an answer has until grpc-go opens a stream for it. Nil would not do, since
// that is also the address of a connection that has none.
type noPeer struct{}

func (noPeer) Network() string { return "" }
func (noPeer) String() string  { return "" }

func nothingReceived() received { return received{peer: peer.Peer{Addr: noPeer{}}} }

func (a *received) opened() bool {
	_, none := a.peer.Addr.(noPeer)
	return !none
}

// handTo copies a into the caller's grpc.Header, grpc.Trailer and grpc.Peer options.
// Like grpc-go, it leaves them alone if no stream was opened.
func (a *received) handTo(opts []grpc.CallOption) {
	if len(opts) == 0 || !a.opened() {
		return
	}
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = copyOf(a.header)
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = copyOf(a.trailer)
		case grpc.PeerCallOption:
			*opt.PeerAddr = a.peer
		}
	}
}

func copyOf(md metadata.MD) metadata.MD {
	if md == nil {
		return nil
	}
	return md.Copy()
}

// runOnFinish runs the caller's OnFinish options, and returns err.
func runOnFinish(opts []grpc.CallOption, err error) error {
	for _, opt := range opts {
		if opt, ok := opt.(grpc.OnFinishCallOption); ok {
			opt.OnFinish(err)
		}
	}
	return err
}
