// Package released_test holds the working tree to what a released build stored. `make compat` runs it
// once for each release.
package released_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const charge = testsvc.TestService_Charge_FullMethodName

func releasedTree(t *testing.T) string {
	tree := os.Getenv("RETRYBUDGET_RELEASED_TREE")
	if tree == "" {
		t.Skip("this needs a copy of a released commit; run make compat")
	}
	return tree
}

// buildTwice builds the program in dir against the release and against the working tree.
func buildTwice(t *testing.T, dir string) (released, today string) {
	inRelease := filepath.Join(releasedTree(t), "compat"+dir)
	require.NoError(t, os.CopyFS(inRelease, os.DirFS(dir)))
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(inRelease)) })
	return build(t, inRelease), build(t, dir)
}

func TestHTTPKeysAndStepKeysOfTheRelease(t *testing.T) {
	if _, err := os.Stat(filepath.Join(releasedTree(t), "httpretry")); err != nil {
		t.Skip("the first release derives neither kind of key")
	}
	keysOf := func(program string) []string {
		output, err := exec.CommandContext(t.Context(), program).CombinedOutput()
		require.NoError(t, err, "%s", output)
		return strings.Fields(string(output))
	}
	released, today := buildTwice(t, "httpkeys")
	want := keysOf(released)
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(want))), 8)
	assert.Equal(t, want, keysOf(today))
}

func TestRecordsOfTheRelease(t *testing.T) {
	released, today := buildTwice(t, "server")
	for kind, address := range map[string]string{"postgres": testdb.StartPostgres(t).Schema(t), "redis": testdb.StartRedis(t).Socket} {
		t.Run(kind, func(t *testing.T) {
			compare(t, start(t, released, kind, address, "released"), start(t, today, kind, address, "today"))
		})
	}
}

func compare(t *testing.T, released, today *grpc.ClientConn) {
	for name, c := range map[string]struct {
		method  string
		request proto.Message
	}{
		"a reply":               {charge, &testsvc.ChargeRequest{AmountCents: 100}},
		"headers and trailers":  {charge, &testsvc.ChargeRequest{Note: "metadata"}},
		"a status with details": {charge, &testsvc.ChargeRequest{Note: "status"}},
		"a permanent error":     {charge, &testsvc.ChargeRequest{Note: "permanent"}},
		"a transaction's reply": {charge, &testsvc.ChargeRequest{Note: "transaction"}},
		"a request_id":          {charge, &testsvc.ChargeRequest{RequestId: "order-7"}},
		" a key with spaces ":   {charge, new(testsvc.ChargeRequest)},
		"a map in an Any":       {"/released.Packed/Put", unsortedMap(t)},
	} {
		t.Run(name, func(t *testing.T) {
			first := send(t.Context(), released, c.method, name, c.request)
			require.Contains(t, first.reply.GetChargeId()+first.status.Message(), "released")
			again := send(t.Context(), today, c.method, name, c.request)
			assert.True(t, proto.Equal(first.reply, again.reply), "%v", again.reply)
			assert.True(t, proto.Equal(first.status.Proto(), again.status.Proto()), "%v", again.status)
			first.trailer.Set("idempotent-replayed", "true")
			assert.Equal(t, []metadata.MD{first.header, first.trailer}, []metadata.MD{again.header, again.trailer})
		})
	}
	t.Run("another request under a used key is still refused", func(t *testing.T) {
		got := send(t.Context(), today, charge, "a reply", &testsvc.ChargeRequest{AmountCents: 101})
		assert.Equal(t, codes.InvalidArgument, got.status.Code())
	})
	t.Run("an answer that was too large to keep is not run again", func(t *testing.T) {
		req := &testsvc.ChargeRequest{Note: "oversized"}
		require.NoError(t, send(t.Context(), released, charge, "large", req).status.Err())
		assert.Equal(t, codes.FailedPrecondition, send(t.Context(), today, charge, "large", req).status.Code())
	})
	t.Run("a lease is respected", func(t *testing.T) {
		req := &testsvc.ChargeRequest{Note: "unfinished"}
		running, err := released.NewStream(metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "held"), new(grpc.StreamDesc), charge)
		require.NoError(t, err)
		require.NoError(t, running.SendMsg(req))
		header, err := running.Header()
		require.NoError(t, err)
		require.Equal(t, []string{"released"}, header["made-by"])

		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		got := send(ctx, today, charge, "held", req)
		assert.Error(t, got.status.Err())
		assert.Empty(t, got.header["made-by"], "the handler ran a second time")
	})
	t.Run("a rerun derives the same keys", func(t *testing.T) {
		req := &testsvc.ChargeRequest{Note: "derived keys"}
		keys := send(t.Context(), released, charge, "rerun", req).status.Message()
		require.Len(t, strings.Fields(keys), 7)
		assert.Equal(t, keys, send(t.Context(), today, charge, "rerun", req).status.Message())
	})
}

// unsortedMap returns an Any whose map is encoded with its keys in descending order.
func unsortedMap(t *testing.T) *anypb.Any {
	packed := &anypb.Any{TypeUrl: "type.googleapis.com/google.protobuf.Struct"}
	for _, key := range []string{"c", "b", "a"} {
		entry, err := proto.Marshal(&structpb.Struct{Fields: map[string]*structpb.Value{key: structpb.NewStringValue(key)}})
		require.NoError(t, err)
		packed.Value = append(packed.Value, entry...)
	}
	return packed
}

type answer struct {
	reply           *testsvc.ChargeResponse
	status          *status.Status
	header, trailer metadata.MD
}

func send(ctx context.Context, conn *grpc.ClientConn, method, key string, req proto.Message) answer {
	a := answer{reply: new(testsvc.ChargeResponse)}
	ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", key)
	a.status = status.Convert(conn.Invoke(ctx, method, req, a.reply, grpc.Header(&a.header), grpc.Trailer(&a.trailer)))
	return a
}

func build(t *testing.T, dir string) (program string) {
	program = filepath.Join(t.TempDir(), "server")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-C", dir, "-o", program).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

// start returns once the server answers, and so has applied its migrations.
func start(t *testing.T, program, kind, address, name string) *grpc.ClientConn {
	socket := filepath.Join(testdb.Dir(t), "socket")
	cmd := testdb.Command(program, socket, kind, address, name)
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		assert.NoError(t, cmd.Process.Kill())
		_ = cmd.Wait() // It reports the kill.
	})
	require.Eventually(t, func() bool { _, err := os.Stat(socket); return err == nil }, time.Minute, 10*time.Millisecond)

	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return conn
}
