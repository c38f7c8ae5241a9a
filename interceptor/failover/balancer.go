package failover

import (
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"

	"github.com/retrybudget/retrybudget/internal/health/replica"
)

// A failoverBalancer passes everything on to its child. It only watches the connections that the child
// makes, and wraps the child's pickers. grpc-go calls its methods one at a time.
type failoverBalancer struct {
	cc   balancer.ClientConn
	opts balancer.BuildOptions
	// child is nil until the first config arrives.
	child     *childConn
	childName string

	replicas *replica.Set
	// links maps each balancer.SubConn to its *link. Pickers read it without a lock.
	links  sync.Map
	closed atomic.Bool
}

// A link is one connection to a replica.
type link struct {
	replica *replica.Replica
	state   atomic.Int32
}

func (l *link) is(state connectivity.State) bool { return l.state.Load() == int32(state) }

func newBalancer(cc balancer.ClientConn, opts balancer.BuildOptions) *failoverBalancer {
	b := &failoverBalancer{cc: cc, opts: opts}
	b.replicas = replica.NewSet(b)
	return b
}

// Closed reports whether grpc-go has closed the balancer, as it does when a connection goes idle.
func (b *failoverBalancer) Closed() bool { return b.closed.Load() }

func (b *failoverBalancer) UpdateClientConnState(state balancer.ClientConnState) error {
	c, ok := state.BalancerConfig.(*config)
	if !ok {
		c = defaultConfig() // The older loadBalancingPolicy field gives a name and no config.
	}
	if b.childName != c.child.Name() {
		b.closeChild()
		conn := &childConn{ClientConn: b.cc, b: b}
		conn.policy = c.child.Build(conn, b.opts)
		b.child, b.childName = conn, c.child.Name()
	}
	state.BalancerConfig = c.childConfig
	return b.child.policy.UpdateClientConnState(state)
}

func (b *failoverBalancer) ResolverError(err error) {
	if b.child != nil {
		b.child.policy.ResolverError(err)
	} else {
		b.cc.UpdateState(balancer.State{ConnectivityState: connectivity.TransientFailure, Picker: base.NewErrPicker(err)})
	}
}

// UpdateSubConnState is never called, since NewSubConn gives every connection a listener.
func (*failoverBalancer) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {}

func (b *failoverBalancer) ExitIdle() {
	if b.child != nil {
		b.child.policy.ExitIdle()
	}
}

func (b *failoverBalancer) Close() {
	b.closed.Store(true)
	b.closeChild()
}

// closeChild also shuts down the child's connections, which a child may leave to its parent.
func (b *failoverBalancer) closeChild() {
	if b.child == nil {
		return
	}
	b.child.closed.Store(true)
	b.child.policy.Close()
	for sc := range b.links.Range {
		sc.(balancer.SubConn).Shutdown()
	}
}

// A childConn is the balancer.ClientConn that the child is built on.
type childConn struct {
	balancer.ClientConn
	b      *failoverBalancer
	policy balancer.Balancer
	closed atomic.Bool
}

func (c *childConn) UpdateState(state balancer.State) {
	if c.closed.Load() {
		return
	}
	state.Picker = &picker{child: state.Picker, links: &c.b.links}
	c.ClientConn.UpdateState(state)
}

func (c *childConn) NewSubConn(addresses []resolver.Address, opts balancer.NewSubConnOptions) (balancer.SubConn, error) {
	var (
		sc balancer.SubConn
		l  = new(link)
	)
	listener := opts.StateListener
	opts.StateListener = func(state balancer.SubConnState) {
		c.b.noteState(sc, l, state.ConnectivityState)
		switch {
		case c.closed.Load():
			// The config has replaced this child, and a closed policy must hear nothing more.
		case listener != nil:
			listener(state)
		default:
			c.policy.UpdateSubConnState(sc, state) //nolint:staticcheck // An older policy has no other way to hear.
		}
	}
	sc, err := c.ClientConn.NewSubConn(addresses, opts) //nolint:staticcheck // The child chooses how many addresses it passes.
	if err != nil {
		return nil, err
	}
	l.replica = c.b.replicas.Add(addresses[0].Addr)
	c.b.links.Store(sc, l)
	return sc, nil
}

func (b *failoverBalancer) noteState(sc balancer.SubConn, l *link, state connectivity.State) {
	if l.is(connectivity.Shutdown) {
		return
	}
	if ready := state == connectivity.Ready; ready != l.is(connectivity.Ready) {
		l.replica.SetReady(ready)
	}
	// A connection that cannot be made goes round Idle and Connecting between its tries, and is failing all the while.
	if !l.is(connectivity.TransientFailure) || state == connectivity.Ready || state == connectivity.Shutdown {
		l.state.Store(int32(state))
	}
	if state == connectivity.Shutdown {
		b.links.Delete(sc)
		l.replica.Remove()
	}
}
