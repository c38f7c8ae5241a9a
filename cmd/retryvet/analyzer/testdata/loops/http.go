package loops

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

func transportError(url string) {
	for range 3 {
		if _, err := http.Get(url); err == nil { // want `loop: http.Get makes an HTTP call`
			return
		}
	}
}

func serverError(c *http.Client, r *http.Request) {
	for range 3 {
		resp, err := c.Do(r) // want `loop:`
		if err != nil || resp.StatusCode/100 != 5 {
			return
		}
	}
}

func tooManyRequests(next http.RoundTripper, r *http.Request) {
	for {
		resp, err := next.RoundTrip(r.Clone(ctx)) // want `loop:`
		if err != nil || resp.StatusCode != http.StatusTooManyRequests {
			return
		}
	}
}

type doer interface {
	Do(*http.Request) (*http.Response, error)
}

func expectsCreated(d doer, r *http.Request) {
	for {
		if resp, err := d.Do(r); err == nil && resp.StatusCode == http.StatusCreated { // want `loop:`
			return
		}
	}
}

func alsoWhenDecodingFails(url string, into any) {
	for {
		resp, err := http.Get(url) // want `loop:`
		if err == nil && json.NewDecoder(resp.Body).Decode(into) == nil {
			return
		}
	}
}

func alsoWhenReadingFails(url string, consume func(io.Reader) error) {
	for {
		if resp, err := http.Get(url); err == nil && consume(resp.Body) == nil { // want `loop:`
			return
		}
	}
}

func checkStatus(resp *http.Response) error {
	if resp.StatusCode >= 400 {
		return errors.New(resp.Status)
	}
	return nil
}

func statusCheckedByHelper(url string) {
	for {
		if resp, err := http.Get(url); err == nil && checkStatus(resp) == nil { // want `loop:`
			return
		}
	}
}

func pollsWhileAccepted(url string) {
	for {
		resp, err := http.Get(url)
		if err == nil && resp.StatusCode != http.StatusAccepted {
			return
		}
	}
}

func followsRedirects(url string) {
	for {
		resp, err := http.Get(url)
		if err != nil || resp.StatusCode != http.StatusFound {
			return
		}
		url = resp.Header.Get("Location")
	}
}

func renewsToken(d doer, r *http.Request, renew func()) {
	for {
		if resp, err := d.Do(r); err != nil || resp.StatusCode != http.StatusUnauthorized {
			return
		}
		renew()
	}
}

func triesPorts() {
	for port := 8000; port < 8010; port++ {
		if _, err := http.Get(fmt.Sprint("http://localhost:", port)); err == nil {
			return
		}
	}
}
