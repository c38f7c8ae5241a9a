package outside

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clusterpb "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corepb "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointpb "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	listenerpb "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	discoverypb "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	xdsserver "github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/xds"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retrybudget/retrybudget/idempotency"
	_ "github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// documentedPolicy returns the config under a heading of docs/xds.md, so that the page cannot drift from the tests.
func documentedPolicy(t *testing.T, heading string) *clusterpb.LoadBalancingPolicy {
	t.Helper()
	block := regexp.MustCompile("(?s)## " + heading + "\n.*?```json\n(.*?)```").FindStringSubmatch(readFile(t, "../../docs/xds.md"))
	require.NotNil(t, block, "the page has no config under %q", heading)
	balancing := new(clusterpb.LoadBalancingPolicy)
	require.NoError(t, protojson.Unmarshal([]byte(block[1]), balancing))
	return balancing
}

const acrossZones = "Failover across zones"

// A zone is what xDS calls a locality.
type zone struct {
	weight   uint32
	replicas []*zoneReplica
}

// A zoneReplica is a server with a memory store of its own. Its service may be changed until the first write.
type zoneReplica struct {
	retrytest.Injector
	service rig.Service
	address netip.AddrPort
}

// startZones starts a zone for each weight.
func startZones(t *testing.T, replicasEach int, weights ...uint32) (zones []zone) {
	t.Helper()
	for _, weight := range weights {
		z := zone{weight: weight}
		for range replicasEach {
			once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
			require.NoError(t, err)
			r := new(zoneReplica)
			opts := append(wiring.NewServer(t).ServerOptions(), grpc.ChainUnaryInterceptor(once))
			r.address = netip.MustParseAddrPort(rig.ServeTCP(t, &r.service, r.ServerOptions(opts...)...).Address())
			z.replicas = append(z.replicas, r)
		}
		zones = append(zones, z)
	}
	return zones
}

// reads returns how many attempts at Get have arrived in the zone.
func (z zone) reads() (n int) {
	for _, r := range z.replicas {
		n += len(r.Arrivals(rig.Get))
	}
	return n
}

func endpointsOf(zones []zone) *endpointpb.ClusterLoadAssignment {
	assignment := &endpointpb.ClusterLoadAssignment{ClusterName: "orders"}
	for i, z := range zones {
		locality := &endpointpb.LocalityLbEndpoints{
			Locality:            &corepb.Locality{Zone: strconv.Itoa(i)},
			LoadBalancingWeight: wrapperspb.UInt32(z.weight),
		}
		for _, r := range z.replicas {
			socket := &corepb.SocketAddress{
				Address:       r.address.Addr().String(),
				PortSpecifier: &corepb.SocketAddress_PortValue{PortValue: uint32(r.address.Port())},
			}
			endpoint := &endpointpb.Endpoint{Address: &corepb.Address{Address: &corepb.Address_SocketAddress{SocketAddress: socket}}}
			locality.LbEndpoints = append(locality.LbEndpoints, &endpointpb.LbEndpoint{
				HostIdentifier: &endpointpb.LbEndpoint_Endpoint{Endpoint: endpoint},
			})
		}
		assignment.Endpoints = append(assignment.Endpoints, locality)
	}
	return assignment
}

// ordersListener routes every call to the cluster "orders", and ordersCluster asks the same server for its replicas.
const (
	ordersListener = `{"name": "orders", "apiListener": {"apiListener": {
		"@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
		"routeConfig": {"virtualHosts": [{"domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "orders"}}]}]},
		"httpFilters": [{"name": "router", "typedConfig": {"@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"}}]
	}}}`
	ordersCluster = `{"name": "orders", "type": "EDS", "edsClusterConfig": {"edsConfig": {"ads": {}}}}`
)

// serveXDS starts a management server that describes the zones, and returns a resolver that asks only that server.
func serveXDS(t *testing.T, balancing *clusterpb.LoadBalancingPolicy, zones []zone) resolver.Builder {
	t.Helper()
	listener, cluster := new(listenerpb.Listener), new(clusterpb.Cluster)
	require.NoError(t, protojson.Unmarshal([]byte(ordersListener), listener))
	require.NoError(t, protojson.Unmarshal([]byte(ordersCluster), cluster))
	cluster.LoadBalancingPolicy = balancing
	snapshot, err := cache.NewSnapshot("1", map[resource.Type][]types.Resource{
		resource.ListenerType: {listener}, resource.ClusterType: {cluster}, resource.EndpointType: {endpointsOf(zones)},
	})
	require.NoError(t, err)
	snapshots := cache.NewSnapshotCache(true, cache.IDHash{}, nil)
	require.NoError(t, snapshots.SetSnapshot(t.Context(), "client", snapshot))
	server := rig.ServeAnyTCP(t, func(s *grpc.Server) {
		discoverypb.RegisterAggregatedDiscoveryServiceServer(s, xdsserver.NewServer(t.Context(), snapshots, nil))
	})

	builder, err := xds.NewXDSResolverWithConfigForTesting(fmt.Appendf(nil,
		`{"xds_servers": [{"server_uri": "passthrough:///%s", "channel_creds": [{"type": "insecure"}]}], "node": {"id": "client"}}`,
		server.Address()))
	require.NoError(t, err)
	return builder
}

// dialZones returns a client once it has reached every replica. Until then, the balancer shares the calls among
// the zones that happened to connect first.
func dialZones(t *testing.T, b policy.Budget, balancing *clusterpb.LoadBalancingPolicy, zones []zone) testsvc.TestServiceClient {
	t.Helper()
	conn, err := grpc.NewClient("xds:///orders", wiring.NewClient(t, b).DialOptions(plaintext, grpc.WithResolvers(serveXDS(t, balancing, zones)))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	c := testsvc.NewTestServiceClient(conn)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, z := range zones {
		for _, r := range z.replicas {
			for len(r.Arrivals(rig.Get)) == 0 {
				err := get(ctx, c)
				require.NoError(t, ctx.Err(), "%s was never reached; the last call gave %v", r.address, err)
			}
		}
	}
	return c
}

// patient is for the real clock. Its waits are short, and its timeouts too long for a busy machine to reach.
func patient() policy.Budget {
	b := budgetFor("orders", policy.Keyed)
	b.BaseDelay, b.AttemptTimeout, b.Total = time.Millisecond, 30*time.Second, 2*time.Minute
	return b
}

// assertShares checks what percentage of the calls goes to each of three zones that are weighted 5, 90 and 5.
func assertShares(t *testing.T, balancing *clusterpb.LoadBalancingPolicy, want ...float64) {
	t.Helper()
	const calls = 2000
	zones := startZones(t, 1, 5, 90, 5)
	c := dialZones(t, patient(), balancing, zones)
	var before []int
	for _, z := range zones {
		before = append(before, z.reads())
	}
	for range calls {
		require.NoError(t, get(t.Context(), c))
	}
	for i, z := range zones {
		percent := 100 * float64(z.reads()-before[i]) / calls
		t.Logf("the zone of weight %d got %.1f%% of the calls", z.weight, percent)
		// Zones are picked at random. Four points are six standard deviations of the largest share.
		assert.InDelta(t, want[i], percent, 4)
	}
}

func TestXDSZoneWeightsHoldBeneathFailover(t *testing.T) {
	assertShares(t, documentedPolicy(t, acrossZones), 5, 90, 5)
}

func TestXDSCallsFailOverToAnotherZone(t *testing.T) {
	const calls = 200
	zones := startZones(t, 1, 5, 90, 5)
	c := dialZones(t, patient(), documentedPolicy(t, acrossZones), zones)
	sick := zones[1]
	before := sick.reads()
	sick.replicas[0].Always(rig.Get, unavailable)

	// By weight alone, all three attempts of most calls would go to the sick zone.
	for range calls {
		require.NoError(t, get(t.Context(), c))
	}
	assert.Greater(t, sick.reads(), before, "no call met the fault")
}

func TestXDSZoneWeightsAreIgnoredWithoutAChildPolicy(t *testing.T) {
	balancing := new(clusterpb.LoadBalancingPolicy)
	require.NoError(t, protojson.Unmarshal([]byte(`{"policies": [{"typedExtensionConfig": {"typedConfig": {
		"@type": "type.googleapis.com/xds.type.v3.TypedStruct", "typeUrl": "type.googleapis.com/retrybudget_failover", "value": {}
	}}}]}`), balancing))
	assertShares(t, balancing, 33, 33, 33)
}

const withinZones = "Failover within each zone"

func TestXDSZoneWeightsHoldAboveNestedFailover(t *testing.T) {
	assertShares(t, documentedPolicy(t, withinZones), 5, 90, 5)
}

func TestXDSNestedFailoverAvoidsATriedReplicaWithinItsZone(t *testing.T) {
	zones := startZones(t, 2, 5, 90, 5)
	b := patient()
	b.MaxAttempts = 2
	c := dialZones(t, b, documentedPolicy(t, withinZones), zones)
	sick := zones[1].replicas[0]
	before := len(sick.Arrivals(rig.Get))
	sick.Always(rig.Get, unavailable)

	// The calls run together, since round_robin alone would give a lone call's retry the next replica.
	var calls sync.WaitGroup
	for range 20 {
		calls.Go(func() { assert.NoError(t, get(t.Context(), c)) })
	}
	calls.Wait()
	assert.Greater(t, len(sick.Arrivals(rig.Get)), before, "no call met the fault")
}

func TestXDSNestedFailoverDoesNotSteerARetryToAnotherZone(t *testing.T) {
	zones := startZones(t, 1, 5, 90, 5)
	c := dialZones(t, patient(), documentedPolicy(t, withinZones), zones)
	sick := zones[1].replicas[0]
	sick.Always(rig.Get, unavailable)

	for range 20 {
		_ = get(t.Context(), c) // Most calls fail, since each attempt picks its zone by weight.
	}
	assert.True(t, slices.ContainsFunc(sick.Arrivals(rig.Get), func(a retrytest.Arrival) bool {
		return len(a.Metadata.Get("grpc-previous-rpc-attempts")) > 0
	}), "no retry went to the sick zone")
}

// Only the replica that ran a write has its key, so the retry must return there, whichever zone is picked for it.
func TestXDSSlowKeyedWritesSucceedWithOneEffectEach(t *testing.T) {
	const writes, attemptTimeout = 20, 2 * time.Second
	for _, heading := range []string{acrossZones, withinZones} {
		t.Run(heading, func(t *testing.T) {
			var effects [writes]atomic.Int32
			// With equal weights, two retries in three are picked by a zone that does not have their replica.
			zones := startZones(t, 1, 1, 1, 1)
			for _, z := range zones {
				z.replicas[0].service.OnCharge = func(_ context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
					effects[req.GetAmountCents()].Add(1)
					// The write just outlasts its first attempt, which leaves a busy machine most of the second.
					time.Sleep(attemptTimeout + 200*time.Millisecond)
					return &testsvc.ChargeResponse{AmountCents: req.GetAmountCents()}, nil
				}
			}
			b := patient()
			b.AttemptTimeout = attemptTimeout
			c := dialZones(t, b, documentedPolicy(t, heading), zones)

			var calls sync.WaitGroup
			for i := range int64(writes) {
				calls.Go(func() {
					resp, err := c.Charge(t.Context(), &testsvc.ChargeRequest{AmountCents: i})
					if assert.NoError(t, err, "write %d", i) {
						assert.Equal(t, i, resp.GetAmountCents())
					}
				})
			}
			calls.Wait()
			for i := range effects {
				assert.EqualValues(t, 1, effects[i].Load(), "effects of write %d", i)
			}
		})
	}
}
