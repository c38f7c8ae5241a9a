package loops

import (
	"net/http"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var (
	busy    = map[codes.Code]bool{codes.OK: false, codes.ResourceExhausted: true}
	gateway = map[int]struct{}{http.StatusBadGateway: {}}
	final   = []codes.Code{codes.OK, codes.InvalidArgument}

	retryUntilCreated = []codes.Code{codes.NotFound}
)

func codesSpelledOut() {
	for slices.Contains([]codes.Code{codes.Aborted}, status.Code(ping())) { // want `loop:`
	}
	for busy[status.Code(ping())] { // want `loop:`
	}
	for !slices.Contains(final, status.Code(ping())) { // want `loop:`
	}

	for slices.Contains(final, status.Code(ping())) {
	}
	for slices.Contains(retryUntilCreated, status.Code(ping())) {
	}
}

func statusesSpelledOut(url string) {
	for {
		resp, err := http.Get(url) // want `loop:`
		if err != nil {
			return
		}
		if _, ok := gateway[resp.StatusCode]; !ok {
			break
		}
	}
	for {
		resp, err := http.Get(url)
		if err != nil || !slices.Contains([]int{http.StatusAccepted, http.StatusBadGateway}, resp.StatusCode) {
			break
		}
	}
}
