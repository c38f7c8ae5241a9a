package testdb

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const loopback = "127.0.0.1"

// Redis is a Redis server on a private socket. It logs each write before it answers, but does not sync.
type Redis struct {
	Process
	Socket string
}

// StartRedis starts an empty server. settings are further arguments for it.
func StartRedis(t testing.TB, settings ...string) *Redis {
	t.Helper()
	server, dir := Find(t, "redis-server", "", "redis-server"), Dir(t)
	r := &Redis{Process: Process{t: t, dir: dir, crash: os.Kill}, Socket: filepath.Join(dir, "socket")}
	r.command = func() *exec.Cmd {
		return Command(server, append([]string{
			"--port", "0", "--unixsocket", r.Socket, "--save", "", "--appendonly", "yes", "--appendfsync", "no",
		}, settings...)...)
	}
	r.ready = func() error {
		// A plain dial first, since go-redis logs and backs off when one of its own fails.
		conn, err := net.Dial("unix", r.Socket)
		if err != nil {
			return err
		}
		_ = conn.Close() // nothing was sent
		return r.Client(t).Ping(t.Context()).Err()
	}
	r.launch()
	return r
}

// Client returns a client that closes when the test ends.
func (r *Redis) Client(t testing.TB) *redis.Client {
	client := redis.NewClient(&redis.Options{Network: "unix", Addr: r.Socket})
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

// StartRedisCluster starts three nodes on free loopback ports, and returns a client for them.
// It needs Redis 7 or later.
func StartRedisCluster(t testing.TB) *redis.ClusterClient {
	t.Helper()
	const nodes, slots = 3, 16384
	var (
		members   []*redis.Client
		addresses []string
	)
	for i := range nodes {
		port, bus := freePorts(t)
		node := StartRedis(t, "--bind", loopback, "--port", port, "--cluster-enabled", "yes", "--cluster-port", bus).Client(t)
		require.NoError(t, node.ClusterAddSlotsRange(t.Context(), i*slots/nodes, (i+1)*slots/nodes-1).Err())
		for _, member := range members {
			require.NoError(t, member.Do(t.Context(), "CLUSTER", "MEET", loopback, port, bus).Err())
		}
		members, addresses = append(members, node), append(addresses, net.JoinHostPort(loopback, port))
	}
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, member := range members {
			assert.Contains(c, member.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		}
	}, time.Minute, 20*time.Millisecond)

	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: addresses})
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

func freePorts(t testing.TB) (first, second string) {
	var ports [2]string
	for i := range ports {
		listener, err := net.Listen("tcp", net.JoinHostPort(loopback, "0"))
		require.NoError(t, err)
		defer listener.Close() //nolint:errcheck // it accepted nothing
		ports[i] = strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	}
	return ports[0], ports[1]
}
