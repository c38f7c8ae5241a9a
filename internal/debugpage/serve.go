package debugpage

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strconv"
)

// ServeHTTP answers GET and HEAD with the page, as HTML or, with ?format=json, as JSON.
func (p *Page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Security-Policy", contentSecurityPolicy)
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		header.Set("Allow", "GET, HEAD")
		http.Error(w, "this page can only be read", http.StatusMethodNotAllowed)
		return
	}

	// The whole body is made first, so that a failure can still change the status.
	var body bytes.Buffer
	var err error
	switch r.URL.Query().Get("format") {
	case "", "html":
		header.Set("Content-Type", "text/html; charset=utf-8")
		err = htmlPage().Execute(&body, p.report())
	case "json":
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(&body)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(p.report())
	default:
		http.Error(w, "format must be html or json", http.StatusBadRequest)
		return
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	header.Set("Content-Length", strconv.Itoa(body.Len()))
	if r.Method == http.MethodGet {
		_, _ = body.WriteTo(w) // An error means that the reader has left, and there is nobody to tell.
	}
}
