//go:build unix

package checkout_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

// A replica is a process of the example that can be killed, restarted and frozen. Each life listens on a new port, so
// callers use the address of a forwarder, which stays the same.
type replica struct {
	program string
	args    []string
	address string
	// log collects the standard error of every life.
	log *os.File

	// backend is the address of the process, or nil while there is none.
	backend atomic.Pointer[string]
	process *exec.Cmd
	// recovering is done once the replica is over its last fault. Until then, only the recovery may touch process.
	recovering sync.WaitGroup
}

func startReplica(t *testing.T, program string, args ...string) *replica {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	r := &replica{program: program, args: args, address: listener.Addr().String(), log: log}

	var forwarding sync.WaitGroup
	forwarding.Go(func() {
		for caller, err := listener.Accept(); err == nil; caller, err = listener.Accept() {
			forwarding.Go(func() { r.forward(caller) })
		}
	})
	t.Cleanup(func() {
		r.recovering.Wait()
		if err := r.kill(); err != nil {
			t.Error(err)
		}
		_, _ = listener.Close(), log.Close() // Neither has anything left to write.
		forwarding.Wait()
	})
	require.NoError(t, r.start())
	return r
}

// forward joins a caller to the process, until either of them hangs up.
func (r *replica) forward(caller net.Conn) {
	defer caller.Close() //nolint:errcheck // The caller sees any failure.
	address := r.backend.Load()
	if address == nil {
		return
	}
	server, err := net.Dial("tcp", *address)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, caller) // Broken connections are the point of the test.
		_ = server.Close()
	}()
	_, _ = io.Copy(caller, server)
}

func (r *replica) start() error {
	cmd := testdb.Command(r.program, r.args...)
	cmd.Stderr = r.log
	printed, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	r.process = cmd
	var address string
	if _, err := fmt.Fscanf(printed, "listening on %s\n", &address); err != nil {
		return fmt.Errorf("%v printed no address: %w", r.args, err)
	}
	r.backend.Store(new(strings.TrimPrefix(address, "http://")))
	return nil
}

// kill sends SIGKILL, and fails unless that is what ended the process.
func (r *replica) kill() error {
	r.backend.Store(nil) // The port will be free for any other program to take.
	cmd := r.process
	if r.process = nil; cmd == nil {
		return fmt.Errorf("%v is not running", r.args)
	}
	_ = cmd.Process.Kill() // Wait tells whether it worked.
	if err := cmd.Wait(); err == nil || err.Error() != "signal: killed" {
		return fmt.Errorf("%v ended by itself, with %v", r.args, cmd.ProcessState)
	}
	return nil
}

// freeze sends SIGSTOP, and fails unless the system reports that the process has stopped.
func (r *replica) freeze() error {
	if r.process == nil {
		return fmt.Errorf("%v is not running", r.args)
	}
	if err := r.process.Process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(r.process.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil {
		return err
	}
	if status.Exited() || status.Signaled() {
		return fmt.Errorf("%v ended by itself, with status %#x", r.args, status)
	}
	return nil
}

func (r *replica) thaw() error { return r.process.Process.Signal(syscall.SIGCONT) }

// recoverAfter runs mend in the background once the delay has passed.
func (r *replica) recoverAfter(t *testing.T, delay time.Duration, mend func() error) {
	r.recovering.Go(func() {
		time.Sleep(delay)
		if err := mend(); err != nil {
			t.Error(err)
		}
	})
}

func (r *replica) logged(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile(r.log.Name())
	require.NoError(t, err)
	return string(text)
}
