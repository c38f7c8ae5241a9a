// Package testdb starts throwaway servers, such as PostgreSQL and Redis, for this module's tests.
// A test whose server is not installed is skipped, or with RETRYBUDGET_REQUIRE_STORES=1 fails.
package testdb

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Process is a server that can be crashed and started again on the same files.
// It ends with its test. One goroutine uses it at a time.
type Process struct {
	t       testing.TB
	dir     string
	command func() *exec.Cmd
	// crash ends the server, and its children, with no orderly shutdown.
	crash os.Signal
	ready func() error

	running *exec.Cmd
	exited  chan struct{}
}

func (p *Process) launch() {
	p.t.Cleanup(p.Crash)
	p.Start()
}

// Launch starts a program that needs no more care than a file of settings, which it finds in its working
// directory. It is skipped or failed like a store that is not installed.
func Launch(t testing.TB, program, file, settings string, ready func() error, args ...string) {
	t.Helper()
	path, dir := Find(t, program, "/usr/sbin/"+program, program), Dir(t)
	require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(settings), 0o644))
	p := &Process{t: t, dir: dir, crash: os.Kill, ready: ready, command: func() *exec.Cmd { return Command(path, args...) }}
	p.launch()
}

// Start starts a server that is not running, and waits until it answers.
func (p *Process) Start() {
	p.t.Helper()
	log, err := os.Create(filepath.Join(p.dir, "log"))
	require.NoError(p.t, err)
	defer log.Close() //nolint:errcheck // only the server writes to it

	cmd, exited := p.command(), make(chan struct{})
	cmd.Dir, cmd.Stdout, cmd.Stderr = p.dir, log, log
	require.NoError(p.t, cmd.Start())
	p.running, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // a crash is how it ends
		close(exited)
	}()

	timeout := time.After(time.Minute)
	for err = p.ready(); err != nil; err = p.ready() {
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-exited:
		case <-timeout:
		}
		output, _ := os.ReadFile(log.Name())
		p.t.Fatalf("%s did not start: %v\n%s", cmd.Path, err, output)
	}
}

// Crash ends the server abruptly, if it is running.
func (p *Process) Crash() {
	if p.running != nil {
		_ = p.running.Process.Signal(p.crash) // fails only if it has ended
		<-p.exited
		p.running = nil
	}
}

// Dir returns a directory for sockets, which is removed when the test ends. It is not under TMPDIR,
// which may be too long for a socket's name, or closed to the user that PostgreSQL runs as.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "retrybudget-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Find returns the path of a program: from PATH, or else the last match of elsewhere.
func Find(t testing.TB, program, elsewhere, debianPackage string) string {
	t.Helper()
	if path, err := exec.LookPath(program); err == nil {
		return path
	}
	if paths, _ := filepath.Glob(elsewhere); len(paths) > 0 {
		return paths[len(paths)-1]
	}
	giveUp := t.Skipf
	if os.Getenv("RETRYBUDGET_REQUIRE_STORES") == "1" {
		giveUp = t.Fatalf
	}
	giveUp("%s is not on PATH; on Debian or Ubuntu: apt-get install %s", program, debianPackage)
	return ""
}
