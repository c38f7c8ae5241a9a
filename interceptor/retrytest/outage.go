package retrytest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// quietFor is how long no attempt must arrive before a service is taken to have given up.
const quietFor = 2 * time.Second

// AssertAttemptsWhileDown takes down every method of the Injector's server, which stands in for a dependency of the
// service under test. It then calls request, which should send one request to that service. It fails the test if the
// dependency gets more than most attempts, or none, and reports whether it passed. Afterwards the dependency is as it was.
//
// Send the request through a client that retries, as the service's real callers do. A handler that drops its context
// makes no more attempts by itself, but it cannot tell its caller to stop, and the two then multiply.
//
// Retries may outlive the request, so the count ends only after two seconds with no arrival. Inside synctest.Test that
// takes no real time.
func (in *Injector) AssertAttemptsWhileDown(t TB, most int, request func()) bool {
	t.Helper()
	in.setOutage(make(map[string]int))
	defer in.setOutage(nil)
	request()
	total, detail := in.outageSoFar()
	for before := -1; total > before && total <= most; total, detail = in.outageSoFar() {
		before = total
		time.Sleep(quietFor)
	}
	switch {
	case total == 0:
		t.Errorf("no attempt reached the dependency, so the request shows nothing about its retries")
	case total > most:
		t.Errorf("with its dependency down, one request caused %d attempts, over the bound of %d: %s", total, most, detail)
	default:
		return true
	}
	return false
}

var down = Fail(codes.Unavailable)

func (in *Injector) setOutage(counts map[string]int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.outage = counts
}

func (in *Injector) outageSoFar() (total int, detail string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	var parts []string
	for _, method := range slices.Sorted(maps.Keys(in.outage)) {
		total += in.outage[method]
		parts = append(parts, fmt.Sprintf("%d of %s", in.outage[method], method))
	}
	return total, strings.Join(parts, ", ")
}
