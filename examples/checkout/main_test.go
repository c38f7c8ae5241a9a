package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOneCommandServesTheShop(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	printed, out := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		ended <- run(ctx, settings{run: "all"}, out)
		_ = out.Close() // It never fails.
	}()
	defer func() {
		stop()
		assert.NoError(t, <-ended)
	}()
	var site string
	_, err := fmt.Fscanf(printed, "listening on %s\n", &site)
	require.NoError(t, err)
	assert.Contains(t, site, "http://127.0.0.1:")

	page := func(resp *http.Response, err error) string {
		require.NoError(t, err)
		defer resp.Body.Close() //nolint:errcheck // It has been read.
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return string(body)
	}
	form := hiddenFields(page(http.Get(site))) //nolint:bodyclose // page closes it.
	form.Set("item", "kettle")
	form.Set("address", "1 Main Street")
	submit := func() string { return page(http.PostForm(site+"/orders", form)) } //nolint:bodyclose // page closes it.

	confirmation := submit()
	assert.Contains(t, confirmation, "You paid $20.01.")
	assert.Equal(t, confirmation, submit(), "the same form is the same order")
	form.Set("item", "teapot")
	assert.Contains(t, submit(), "already been used for another order")
}

func TestMissingFlagsAreNamed(t *testing.T) {
	for what, want := range map[string]string{
		"front": "-checkout", "checkout": "-payments", "payments": "-database", "tables": "-database", "shop": "unknown",
	} {
		assert.ErrorContains(t, run(t.Context(), settings{run: what}, io.Discard), want)
	}
}
