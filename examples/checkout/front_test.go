package main

import (
	"crypto/rand"
	"html"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
)

// hiddenFields returns what a browser would submit from a page without the customer's help.
func hiddenFields(page string) url.Values {
	form := url.Values{}
	for _, m := range regexp.MustCompile(`type="hidden" name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
		form.Set(m[1], html.UnescapeString(m[2]))
	}
	return form
}

func (s *testShop) post(form url.Values) *httptest.ResponseRecorder {
	req, page := httptest.NewRequest(http.MethodPost, "/orders", strings.NewReader(form.Encode())), httptest.NewRecorder()
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	newFront(s.client).ServeHTTP(page, req)
	return page
}

func TestThePageOfAnOrderInDoubtFinishesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := startShop(t)
		form := url.Values{"token": {rand.Text()}, "item": {"kettle"}, "address": {`"><b>1 & 2</b> Main Street`}}

		s.faults.Always(ship, retrytest.Fail(codes.Unavailable))
		page := s.post(form)
		require.Equal(t, http.StatusServiceUnavailable, page.Code)
		assert.Contains(t, page.Body.String(), "still confirming")
		assert.NotContains(t, page.Body.String(), "<b>")
		assert.Equal(t, []entryKind{charged}, s.effects())

		s.faults.Always(ship, retrytest.Pass())
		assert.Equal(t, http.StatusOK, s.post(hiddenFields(page.Body.String())).Code)
		assert.Equal(t, []entryKind{charged, shipped}, s.effects())
	})
}

// This is why the page of an order in doubt does not let the customer edit it.
func TestAnUnfinishedOrderThatIsEditedBecomesAnotherOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := startShop(t)
		form := url.Values{"token": {rand.Text()}, "item": {"kettle"}, "address": {"1 Main Street"}}
		s.faults.Always(ship, retrytest.Fail(codes.Unavailable))
		require.Equal(t, http.StatusServiceUnavailable, s.post(form).Code)

		s.faults.Always(ship, retrytest.Pass())
		form.Set("address", "2 Main Street")
		assert.Equal(t, http.StatusOK, s.post(form).Code)
		assert.Equal(t, []entryKind{charged, charged, shipped}, s.effects())
	})
}

func TestABadFormIsRefusedBeforeTheCharge(t *testing.T) {
	for _, c := range []struct {
		name, field, value string
		want               int
	}{
		{"no token", "token", "", http.StatusBadRequest},
		{"a short token", "token", "ABC", http.StatusBadRequest},
		{"a token with a line break", "token", rand.Text() + "\n", http.StatusBadRequest},
		{"no address", "address", "", http.StatusBadRequest},
		{"an address of spaces", "address", "  ", http.StatusBadRequest},
		{"a long address", "address", strings.Repeat("a", 201), http.StatusBadRequest},
		{"an address with a zero byte", "address", "a\x00", http.StatusBadRequest},
		{"an address that is not UTF-8", "address", "a\xff", http.StatusBadRequest},
		{"an unknown item", "item", "piano", http.StatusUnprocessableEntity},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := startShop(t)
			form := url.Values{"token": {rand.Text()}, "item": {"kettle"}, "address": {"1 Main Street"}}
			form.Set(c.field, c.value)
			assert.Equal(t, c.want, s.post(form).Code)
			assert.Empty(t, s.effects())
		})
	}
}
