package testdb

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const pgbouncerSettings = `[databases]
postgres = host=%s port=5432 user=test
[pgbouncer]
unix_socket_dir = %s
listen_port = 5432
auth_type = any
pool_mode = transaction
default_pool_size = %d
`

// StartPgbouncer starts pgbouncer in transaction mode, with at most poolSize connections to p.
// It returns connection strings for the public schema, through pgbouncer and past it.
func (p *Postgres) StartPgbouncer(t testing.TB, poolSize int) (pooled, direct string) {
	t.Helper()
	program, dir := Find(t, "pgbouncer", "/usr/sbin/pgbouncer", "pgbouncer"), Dir(t)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "settings.ini"), fmt.Appendf(nil, pgbouncerSettings, p.dir, dir, poolSize), 0o644))

	bouncer := &Postgres{Process: Process{t: t, dir: dir, crash: os.Kill}}
	bouncer.command = func() *exec.Cmd {
		cmd := Command(program, "settings.ini")
		require.NoError(t, dropRoot(cmd, dir))
		return cmd
	}
	bouncer.ready = func() error { return bouncer.exec(t, "SELECT 1") }
	bouncer.launch()
	return bouncer.address(), p.address()
}
