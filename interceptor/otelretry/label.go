package otelretry

import (
	"slices"
	"strconv"
	"sync"
	"unicode/utf8"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"google.golang.org/grpc/codes"
)

const (
	keyDependency = attribute.Key("retrybudget.dependency")
	keyMethod     = attribute.Key("retrybudget.method")
	keyCallPath   = attribute.Key("retrybudget.call_path")
	keyKind       = attribute.Key("retrybudget.kind")
	keyStatus     = attribute.Key("retrybudget.status")
	keyDecision   = attribute.Key("retrybudget.decision")
	keyReason     = attribute.Key("retrybudget.reason")
	keyLayer      = attribute.Key("retrybudget.layer")
	keyChange     = attribute.Key("retrybudget.change")
	keySignal     = attribute.Key("retrybudget.signal")
	keyStream     = attribute.Key("retrybudget.stream")
	keyOptional   = attribute.Key("retrybudget.optional")
	keyOutcome    = attribute.Key("retrybudget.outcome")
)

const (
	other      = "other"
	maxNames   = 500
	maxNameLen = 256
)

// names bounds the values of one attribute. The zero value is ready.
type names struct {
	mu   sync.RWMutex
	kept map[string]bool
}

func (n *names) bound(name string) string {
	n.mu.RLock()
	kept, full := n.kept[name], len(n.kept) >= maxNames
	n.mu.RUnlock()
	if kept {
		return name
	}
	// OTLP cannot carry invalid UTF-8, and one such value would fail every export.
	if full || len(name) > maxNameLen || !utf8.ValidString(name) {
		return other
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.kept[name] && len(n.kept) >= maxNames {
		return other
	}
	if n.kept == nil {
		n.kept = make(map[string]bool)
	}
	n.kept[name] = true
	return name
}

// statuses are the values of keyStatus. A server may answer with any number.
var statuses = func() map[string]bool {
	known := make(map[string]bool)
	for c := codes.OK; c <= codes.Unauthenticated; c++ {
		known[c.String()] = true
	}
	for status := 100; status < 600; status++ {
		known[strconv.Itoa(status)] = true
	}
	return known
}()

func boundStatus(status string) string {
	if statuses[status] {
		return status
	}
	return other
}

// labels are the attributes of one series, already bounded. Those that are empty are left out.
type labels struct {
	dependency, method, callPath, kind, status, decision, reason, layer, outcome, change, signal, stream, optional string
}

func (l labels) attributes() []attribute.KeyValue {
	all := []attribute.KeyValue{
		keyDependency.String(l.dependency), keyMethod.String(l.method), keyCallPath.String(l.callPath),
		keyKind.String(l.kind), keyStatus.String(l.status), keyDecision.String(l.decision), keyReason.String(l.reason),
		keyLayer.String(l.layer), keyOutcome.String(l.outcome), keyChange.String(l.change), keySignal.String(l.signal), keyStream.String(l.stream),
		keyOptional.String(l.optional),
	}
	return slices.DeleteFunc(all, func(kv attribute.KeyValue) bool { return kv.Value.AsString() == "" })
}

// measurement is labels in the form that the instruments take, slices included, so that using it allocates nothing.
type measurement struct {
	add    []metric.AddOption
	record []metric.RecordOption
}

// series keeps the measurement of each labels that has occurred. The zero value is ready.
type series struct{ known sync.Map }

func (s *series) of(l labels) *measurement {
	m, ok := s.known.Load(l)
	if !ok {
		set := metric.WithAttributes(l.attributes()...)
		m, _ = s.known.LoadOrStore(l, &measurement{[]metric.AddOption{set}, []metric.RecordOption{set}})
	}
	return m.(*measurement)
}
