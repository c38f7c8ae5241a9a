package engine

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/retrybudget/retrybudget/policy"
)

// A Layer is a retry mechanism other than the one that finds it.
type Layer uint8

// The layers that can be found.
const (
	LayerGRPC Layer = iota
	LayerOurs
	LayerMiddleware
	LayerInner
	LayerMissingServer
	LayerHandlerLoop
	LayerEnvoy
)

var layerNames = [...]string{
	LayerGRPC: "grpc-go", LayerOurs: "retrybudget", LayerMiddleware: "go-grpc-middleware", LayerInner: "inner-interceptor",
	LayerMissingServer: "missing-server", LayerHandlerLoop: "handler-loop", LayerEnvoy: "envoy",
}

// envoyAdvice is what to do about LayerEnvoy, which clients and servers both find.
const envoyAdvice = "the proxy in front of this server retries, whatever a method's Safety; turn its retries off"

// layersFound holds those that have been reported.
type layersFound [len(layerNames)]atomic.Bool

func (f *layersFound) first(layer Layer) bool { return !f[layer].Load() && !f[layer].Swap(true) }

// ReportSecondLayer tells the log and the observers of another retry layer, once for each.
func (cl *Client) ReportSecondLayer(ctx context.Context, method string, layer Layer, advice string) {
	if cl.found.first(layer) {
		r := cl.Retrier
		report(ctx, r.Logger(), r.Observers(),
			policy.SecondLayer{Name: layerNames[layer], Dependency: r.Budget(ctx, method).Dependency, Method: method, Advice: advice})
	}
}

// ReportSecondLayer is [Client.ReportSecondLayer] for a call that has begun.
func (c *Driver) ReportSecondLayer(layer Layer, advice string) {
	if r := c.client.Retrier; c.client.found.first(layer) {
		report(c.ctx, r.Logger(), r.Observers(),
			policy.SecondLayer{Name: layerNames[layer], Dependency: c.budget.Dependency, Method: c.method, Advice: advice})
	}
}

func report(ctx context.Context, logger *slog.Logger, observers []policy.Observer, found policy.SecondLayer) {
	logger.LogAttrs(ctx, slog.LevelWarn, "second retry layer found",
		slog.String("layer", found.Name), slog.String("dependency", found.Dependency), slog.String("method", found.Method),
		slog.String("advice", found.Advice))
	for _, o := range observers {
		if o.OnSecondLayer != nil {
			o.OnSecondLayer(ctx, found)
		}
	}
}
