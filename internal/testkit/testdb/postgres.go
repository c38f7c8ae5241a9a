package testdb

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
)

// Postgres is a PostgreSQL server on a private socket. It does not sync its files, so it survives a
// crash of its own but not of the machine.
type Postgres struct {
	Process
	schemas atomic.Int32
}

// StartPostgres starts a server with an empty database.
func StartPostgres(t testing.TB) *Postgres {
	t.Helper()
	initdb, err := filepath.EvalSymlinks(Find(t, "initdb", "/usr/lib/postgresql/*/bin/initdb", "postgresql"))
	require.NoError(t, err)
	dir := Dir(t)
	command := func(program string, args ...string) *exec.Cmd {
		cmd := Command(filepath.Join(filepath.Dir(initdb), program), append(args, "-D", "data")...)
		cmd.Dir = dir
		require.NoError(t, dropRoot(cmd, dir))
		return cmd
	}
	output, err := command("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", "--auth=trust", "--username=test").CombinedOutput()
	require.NoError(t, err, "%s", output)

	p := &Postgres{Process: Process{t: t, dir: dir, crash: syscall.SIGQUIT}}
	p.command = func() *exec.Cmd {
		return command("postgres", "-k", dir, "-p", "5432", "-c", "listen_addresses=", "-c", "fsync=off", "-c", "shared_buffers=32MB")
	}
	p.ready = func() error { return p.exec(t, "SELECT 1") }
	p.launch()
	return p
}

func (p *Postgres) address() string {
	return "host=" + p.dir + " port=5432 user=test dbname=postgres sslmode=disable"
}

func (p *Postgres) exec(t testing.TB, sql string) error {
	conn, err := pgx.Connect(t.Context(), p.address())
	if err != nil {
		return err
	}
	defer conn.Close(t.Context()) //nolint:errcheck // the statement's error is the one that matters
	_, err = conn.Exec(t.Context(), sql)
	return err
}

// Schema makes an empty schema and returns a connection string for it.
// More settings may be appended, as in " pool_max_conns=4".
func (p *Postgres) Schema(t testing.TB) string {
	t.Helper()
	name := fmt.Sprint("test", p.schemas.Add(1))
	require.NoError(t, p.exec(t, "CREATE SCHEMA "+name))
	return p.address() + " search_path=" + name
}

// Pool returns a pool that closes when the test ends.
func Pool(t testing.TB, address string) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}
