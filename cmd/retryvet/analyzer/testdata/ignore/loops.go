package ignore

import (
	"iter"
	"log"
	"net/http"

	"example.com/shop/helpers"
)

func atTheKeyword(r *http.Request, turns iter.Seq[int]) {
	//retryvet:ignore it runs only at start-up
	for range 3 {
		if helpers.Send(r) == nil {
			break
		}
	}
	for { //retryvet:ignore it runs only at start-up
		log.Print("sending")
		if helpers.Send(r) == nil {
			break
		}
	}
	//retryvet:ignore it runs only at start-up
	for range turns {
		if helpers.Send(r) == nil {
			break
		}
	}
	//retryvet:ignore
	for range 3 {
		if helpers.Send(r) == nil { // want `needs a reason`
			break
		}
	}
}

func nested(requests []*http.Request) {
	//retryvet:ignore this is not the loop that retries
	for _, r := range requests {
		for range 3 {
			if helpers.Send(r) == nil { // want `loop:`
				break
			}
		}
	}
	//retryvet:ignore this is the loop that retries
	for range 3 {
		for _, r := range requests {
			if helpers.Send(r) == nil {
				return
			}
		}
	}
}

func repeat(fn func() error) {
	//retryvet:ignore it covers every caller
	for range 3 {
		if fn() == nil {
			return
		}
	}
}

func throughHelper(r *http.Request) { repeat(func() error { return helpers.Send(r) }) }

func keepsOtherChecks(http.ResponseWriter, *http.Request) {
	//retryvet:ignore it excuses only the loop
	for range 3 {
		if _, err := http.Get("http://shop"); err == nil { // want `context:`
			return
		}
	}
}
