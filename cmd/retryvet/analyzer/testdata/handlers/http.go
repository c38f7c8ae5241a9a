package handlers

import (
	"context"
	"net/http"

	"example.com/shop/helpers"
)

type api struct {
	client *http.Client
	store  *helpers.Store
}

func (a api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	http.Get("http://shop")               // want `^context: http.Get makes an HTTP call.*pass r.Context\(\) to http.NewRequestWithContext`
	a.client.Post("http://shop", "", nil) // want `context:`
	a.store.Ping(context.Background())    // want `context:.*gRPC`

	plain, _ := http.NewRequest("GET", "http://shop", nil)
	a.client.Do(plain) // want `context:`
	fresh, _ := http.NewRequestWithContext(context.TODO(), "GET", "http://shop", nil)
	a.client.Do(fresh)                         // want `context:`
	a.client.Do(r.Clone(context.Background())) // want `context:`
	a.client.Do(&http.Request{})               // want `context:`
	made, _ := helpers.NewGet("http://shop")
	helpers.Send(made) // want `context:`
}

func (a api) sound(w http.ResponseWriter, r *http.Request) {
	own, _ := http.NewRequestWithContext(r.Context(), "GET", "http://shop", nil)
	a.client.Do(own)
	a.client.Do(r)

	later, _ := http.NewRequest("GET", "http://shop", nil)
	a.client.Do(later.WithContext(r.Context()))
	a.send(r.Context(), later)

	inPlace, _ := http.NewRequest("GET", "http://shop", nil)
	*inPlace = *inPlace.WithContext(r.Context())
	a.client.Do(inPlace)

	a.ServeHTTP(w, r) // Its findings are reported once, in it.
}

func (a api) send(ctx context.Context, r *http.Request) { a.client.Do(r.WithContext(ctx)) }

func routes(mux *http.ServeMux, store *helpers.Store) {
	startUp := context.Background()
	store.Ping(startUp)
	http.Get("http://config")
	mux.HandleFunc("/", func(http.ResponseWriter, *http.Request) {
		store.Ping(startUp) // want `context:.*pass the request's context`
	})
}
