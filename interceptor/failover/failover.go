// Package failover is a load-balancing policy that keeps one sick replica from costing calls.
//
// It wraps one of grpc-go's own policies, which still does the balancing. Failover only asks that policy to
// pick again:
//   - a retry, a hedge or a resume avoids the replicas that its call has tried;
//   - a replica that fails five times in a row while another answers is set aside, and so is one that fails clearly
//     more often than the others. It then gets one first attempt at a time, until it answers one. The gap starts at
//     100 ms and doubles up to 5 s, but grows by only a quarter while the other replicas fail too;
//   - a replica that answers nothing while the others do is set aside without waiting for timeouts, and the attempts
//     that it holds are cancelled and retried elsewhere, if that is safe;
//   - at most two thirds of the replicas are set aside, and none while the others are falling behind. No call fails
//     for want of a preferred one.
//
// A Keyed write that may have run on a replica with a memory store is retried on that replica only.
//
// It learns from the calls that pass through an interceptor.Client, and reports to that Client's log and
// observers. Other calls on the connection are balanced too, and avoid the replicas that are set aside.
//
// A call through a Client can set a replica aside with a retryable error, a timeout, a lost hedge, or a stream that
// responds and then breaks within 5 s of its start. An error that is not retryable, such as NotFound or Internal,
// counts as an answer. ResourceExhausted counts as neither, and nor does a cancellation, unless it comes in the last
// tenth of the attempt's time. If every replica is failing, none is set aside. Each
// connection judges its replicas by itself, and forgets when it goes idle.
//
// A probe is a real call, so failover prefers one that can be retried elsewhere. It uses a stream, an Unsafe write
// or a call with only one attempt only when a probe is 500 ms overdue, and that call may then fail. A replica that
// breaks its streams passes each probe and is then set aside again, so it is reported each time. One that leaves
// the resolver while it is set aside is forgotten without a report.
//
// Inner interceptors must pass on the context that they get, or failover cannot tell which replicas a call has
// tried. Once a Client has seen a memory store on a method, it assumes one for the rest of its life. The children
// round_robin, least_request_experimental and weighted_round_robin are tested.
//
// # Moving from a silent replica
//
// The three unanswered attempts must have waited three times as long as an average answer, and the oldest for a fifth
// of its time or a second. A move takes no token, and the log shows it as a timeout. Only a first attempt moves, in
// the first half of its time. Its method must have had a success, and the slowest of its recent ones must fit in the
// time that is left. A server stream moves while its caller waits for the first response, unless it is LongLived. A
// hedged call is left to its hedge.
//
// # Memory stores
//
// A write may go to another replica if the first has released its key. If that replica is gone, the call stops with
// the reason "unsafe". Until the Client has learned what store a method has, an unanswered Keyed attempt is held to
// its replica too, so mark reads Idempotent. A handler or a Do that fails after such an attempt is not retried. A
// deduplicated handler still releases its key, so that the request can be submitted again.
package failover

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
)

// Name is the policy's name in a service config. Importing this package registers it.
//
//	{"loadBalancingConfig": [{"retrybudget_failover": {"childPolicy": [{"least_request_experimental": {}}]}}]}
//
// The child is the first policy in the list that is registered. With no list it is round_robin.
const Name = "retrybudget_failover"

// DialOption turns failover on, over round_robin. The resolver must name each replica, as DNS does for a
// headless Kubernetes Service.
//
// It is a grpc.WithDefaultServiceConfig. Only the last of those counts, and a config from the resolver
// beats them all, so if you have a service config, put [Name] in that.
func DialOption() grpc.DialOption {
	return grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"` + Name + `": {}}]}`)
}

func init() { balancer.Register(builder{}) }

type builder struct{}

func (builder) Name() string { return Name }

func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	return newBalancer(cc, opts)
}
