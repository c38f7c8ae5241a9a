package main

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"html/template"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/proto/shop"
)

var (
	//go:embed pages.html
	pagesHTML string
	pages     = template.Must(template.New("").Funcs(template.FuncMap{"dollars": dollars}).Parse(pagesHTML))

	validToken = regexp.MustCompile(`^[A-Z2-7]{26,64}$`) // This is the alphabet of rand.Text.
	validText  = regexp.MustCompile(`^\P{Cc}{1,200}$`)
)

// newFront returns the web site. It keeps no state, so any replica can take any submission.
func newFront(checkout shop.CheckoutServiceClient) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		// The token is made with the form, so a double click or a reload submits the same one again.
		render(w, http.StatusOK, "form", rand.Text())
	})
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, r *http.Request) { submit(w, r, checkout) })
	return http.MaxBytesHandler(http.NewCrossOriginProtection().Handler(mux), 8<<10)
}

func submit(w http.ResponseWriter, r *http.Request, checkout shop.CheckoutServiceClient) {
	token := r.PostFormValue("token")
	order := &shop.PlaceOrderRequest{OrderId: token, Item: r.PostFormValue("item"), Address: r.PostFormValue("address")}
	// An address that the database cannot store would otherwise fail after the charge, on every rerun.
	if !validToken.MatchString(token) || !isText(order.Item) || !isText(order.Address) {
		render(w, http.StatusBadRequest, "refused", "The form needs its token, an item, and an address of up to 200 characters on one line.")
		return
	}

	// The retries go on if the customer closes the page, since the order may be paid for by then.
	reply, err := checkout.PlaceOrder(context.WithoutCancel(r.Context()), order, idempotency.Key(token))
	switch {
	case status.Code(err) == codes.InvalidArgument:
		render(w, http.StatusConflict, "refused", "This form has already been used for another order.")
	case err != nil:
		// We do not know how far the order got. The page holds the same token and fields, ready to submit again.
		render(w, http.StatusServiceUnavailable, "in doubt", order)
	case reply.Refusal != "":
		render(w, http.StatusUnprocessableEntity, "refused", reply.Refusal)
	default:
		render(w, http.StatusOK, "confirmed", reply)
	}
}

func isText(s string) bool {
	return utf8.ValidString(s) && validText.MatchString(s) && strings.TrimSpace(s) != ""
}

func dollars(cents int64) string { return fmt.Sprintf("$%d.%02d", cents/100, cents%100) }

func render(w http.ResponseWriter, code int, page string, data any) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Cache-Control", "private, no-cache") // A shared cache would give one token to many customers.
	w.WriteHeader(code)
	if err := pages.ExecuteTemplate(w, page, data); err != nil {
		slog.Warn("a page was not sent", "page", page, "error", err)
	}
}
