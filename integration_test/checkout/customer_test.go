//go:build unix

package checkout_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// address has the characters that SQL and HTML would take for their own.
const address = `1 Baker's Row; "<b>" & $2`

// patience only keeps a broken shop from hanging the test, so it is far longer than an order takes.
const patience = time.Minute

type order struct {
	token, address string
	// answers holds the final pages of the two submissions, and of one more after the faults have ended.
	answers [3]page
}

func newOrder(address string) *order { return &order{token: rand.Text(), address: address} }

type page struct {
	status int
	body   string
}

// customers submit forms as browsers do, with no retry library.
type customers struct {
	fronts []string
	client http.Client
	// inDoubt counts the pages that asked for another submission, and cutOff the submissions that got no page.
	inDoubt, cutOff atomic.Int32
	gaveUp          atomic.Bool
}

func newCustomers(t *testing.T, fronts ...*replica) *customers {
	c := &customers{client: http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: mostInFlight}}}
	t.Cleanup(c.client.CloseIdleConnections)
	for _, r := range fronts {
		c.fronts = append(c.fronts, "http://"+r.address+"/orders")
	}
	return c
}

// doubleClick submits the order twice at once, through different front ends.
func (c *customers) doubleClick(ctx context.Context, o *order) {
	var both sync.WaitGroup
	for i := range 2 {
		both.Go(func() { o.answers[i] = c.insist(ctx, o, i) })
	}
	both.Wait()
}

// insist submits the order until it is confirmed or refused. If the customer gives up first, the page has no status.
func (c *customers) insist(ctx context.Context, o *order, firstFront int) page {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for n := firstFront; ; n++ {
		p, err := c.submit(ctx, o, c.fronts[n%len(c.fronts)])
		switch {
		case ctx.Err() != nil:
			c.gaveUp.Store(true)
			return page{body: fmt.Sprintf("no answer to %d submissions: %v", n-firstFront+1, err)}
		case err != nil:
			c.cutOff.Add(1)
		case p.status == http.StatusServiceUnavailable:
			c.inDoubt.Add(1)
		default:
			return p
		}
		time.Sleep(200 * time.Millisecond)
	}
}

func (c *customers) submit(ctx context.Context, o *order, target string) (page, error) {
	form := url.Values{"token": {o.token}, "item": {"kettle"}, "address": {o.address}}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, target, strings.NewReader(form.Encode()))
	if err != nil {
		return page{}, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := c.client.Do(req)
	if err != nil {
		return page{}, err
	}
	defer resp.Body.Close() //nolint:errcheck // A failure shows in the reading.
	body, err := io.ReadAll(resp.Body)
	return page{resp.StatusCode, string(body)}, err
}
