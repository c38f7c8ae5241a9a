package world

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
)

// Balancer names a round robin that takes the replicas in the order of their addresses. grpc-go's own takes them
// in a random order, so no two runs of a world would send the same calls to the sick replica.
const Balancer = "ordered_round_robin"

func init() { balancer.Register(base.NewBalancerBuilder(Balancer, inOrder{}, base.Config{})) }

type inOrder struct{}

func (inOrder) Build(info base.PickerBuildInfo) balancer.Picker {
	if len(info.ReadySCs) == 0 {
		return base.NewErrPicker(balancer.ErrNoSubConnAvailable)
	}
	return &inTurn{conns: slices.SortedFunc(maps.Keys(info.ReadySCs), func(a, b balancer.SubConn) int {
		return cmp.Compare(info.ReadySCs[a].Address.Addr, info.ReadySCs[b].Address.Addr)
	})}
}

type inTurn struct {
	conns []balancer.SubConn
	picks atomic.Uint32
}

func (p *inTurn) Pick(balancer.PickInfo) (balancer.PickResult, error) {
	return balancer.PickResult{SubConn: p.conns[int(p.picks.Add(1))%len(p.conns)]}, nil
}
