//go:build unix

package outside

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

// atLongest bounds each wait of the fleet test. It is long because only a failure ever waits it out.
const atLongest = time.Minute

// A member is one running service of the fleet, as its operator sees it: a policy file, a log and an admin port.
type member struct {
	addresses
	name, policyFile, logFile string
	cmd                       *exec.Cmd
	transport                 *http.Transport
}

// launch starts a service that calls the address next. The process is gone when the test ends.
func launch(t *testing.T, name, policyText, next string) *member {
	t.Helper()
	dir := t.TempDir()
	m := &member{name: name, policyFile: filepath.Join(dir, "retry.yaml"), logFile: filepath.Join(dir, "log"), transport: new(http.Transport)}
	require.NoError(t, os.WriteFile(m.policyFile, []byte(policyText), 0o600))
	log, err := os.Create(m.logFile)
	require.NoError(t, err)
	defer log.Close() //nolint:errcheck // only the service writes to it

	self, err := os.Executable()
	require.NoError(t, err)
	m.cmd = testdb.Command(self, m.policyFile, next)
	m.cmd.Env, m.cmd.Stderr = append(os.Environ(), serviceVariable+"="+name), log
	_, err = m.cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := m.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, m.cmd.Start())
	t.Cleanup(func() {
		m.kill()
		m.transport.CloseIdleConnections()
		text := readFile(t, m.logFile)
		assert.NotContains(t, text, "DATA RACE")
		if t.Failed() {
			t.Logf("The log of %s ends:\n%s", name, text[max(len(text)-3000, 0):])
		}
	})
	require.NoError(t, json.NewDecoder(stdout).Decode(&m.addresses), "%s did not start", name)
	return m
}

// kill works on a process that is stopped, and does nothing to one that has ended.
func (m *member) kill() {
	_ = m.cmd.Process.Kill()
	_ = m.cmd.Wait()
}

func (m *member) get(ctx context.Context, address, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, atLongest)
	defer cancel()
	return download(ctx, m.transport, "http://"+address+path)
}

// ask sends a user's request, and returns the answer's text.
func (m *member) ask(ctx context.Context, path string) string {
	text, err := m.get(ctx, m.Service, path)
	if text == "" && err != nil {
		return err.Error()
	}
	return text
}

func (m *member) metrics(t *testing.T) map[string]string {
	t.Helper()
	page, err := m.get(t.Context(), m.Admin, "/metrics")
	require.NoError(t, err)
	return readPage(page, m.name, 0)
}

// values returns the value of each series of a metric that has all the given pieces of text among its labels.
func (m *member) values(t *testing.T, metric string, labels ...string) (values []float64) {
	t.Helper()
	for series, text := range m.metrics(t) {
		matches := strings.HasPrefix(series, metric+"{")
		for _, label := range labels {
			matches = matches && strings.Contains(series, label)
		}
		if matches {
			value, err := strconv.ParseFloat(text, 64)
			require.NoError(t, err)
			values = append(values, value)
		}
	}
	return values
}

// A debugPage is the part of the page's JSON that the test reads.
type debugPage struct {
	Policy       struct{ SHA256 string }
	Server       struct{ Observe bool }
	Dependencies []struct {
		Observe     bool
		OtherLayers []struct{ Name string }
		Methods     []struct {
			Name   string
			Counts struct{ Observed observedCounts }
		}
	}
}

type observedCounts struct{ Timeout, RetryLost int }

func (m *member) debugPage(ctx context.Context, t require.TestingT) (page debugPage) {
	text, err := m.get(ctx, m.Admin, "/debug/retrybudget?format=json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal([]byte(text), &page))
	return page
}

// edit replaces the policy file, and waits until the page and the log say that the new one is in force.
func (m *member) edit(t *testing.T, policyText string) {
	t.Helper()
	const reloaded = "retry policy reloaded"
	before, hash := strings.Count(readFile(t, m.logFile), reloaded), sha256.Sum256([]byte(policyText))
	require.NoError(t, os.WriteFile(m.policyFile+".new", []byte(policyText), 0o600))
	require.NoError(t, os.Rename(m.policyFile+".new", m.policyFile))
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Equal(c, hex.EncodeToString(hash[:]), m.debugPage(t.Context(), c).Policy.SHA256)
		log, err := os.ReadFile(m.logFile)
		require.NoError(c, err)
		assert.Equal(c, before+1, strings.Count(string(log), reloaded))
	}, atLongest, 20*time.Millisecond, "%s did not reload", m.name)
}
