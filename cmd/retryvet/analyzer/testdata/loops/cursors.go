package loops

import (
	"database/sql"
	"math/rand/v2"
	"time"

	pb "google.golang.org/grpc/health/grpc_health_v1"
)

func scannedRows(rows *sql.Rows) {
	var name string
	for rows.Next() {
		if rows.Scan(&name) == nil && check(name) == nil {
			return
		}
	}
}

type ring struct {
	names   []string
	at      int
	current string
	errors  int
}

func (r *ring) advance() {
	r.at = (r.at + 1) % len(r.names)
	r.current = r.names[r.at]
}

func (r *ring) count() { r.errors++ }

func (r *ring) advancedByMethod() {
	for check(r.names[r.at]) != nil {
		r.advance()
	}
	for check(r.current) != nil {
		r.advance()
	}

	for check(r.names[r.at]) != nil { // want `loop:`
		r.count()
	}
}

func randomChoice(names []string, delays []time.Duration) {
	for check(names[rand.N(len(names))]) != nil {
	}

	for check(names[0]) != nil { // want `loop:`
		time.Sleep(delays[rand.N(len(delays))])
	}
}

func recursiveFallback(name string, second bool) error {
	asked := name
	if second {
		asked = "default"
	}
	if err := check(asked); err == nil || second {
		return err
	}
	return recursiveFallback(name, true)
}

func recursesOnceForTheSameName(name string, second bool) error {
	if err := check(name); err == nil || second { // want `loop:`
		return err
	}
	return recursesOnceForTheSameName(name, true)
}

func dialsAgainForLaterTurns(dial func() pb.HealthClient) {
	for i := range 3 {
		c := client
		if i > 0 {
			c = dial()
		}
		if _, err := c.Check(ctx, req); err == nil { // want `loop:`
			return
		}
	}
}
