package fileformat

import (
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/policy"
)

// A scope is how far a field reaches from where it is written.
type scope int

const (
	// ofRule fields pass from an entry to its method rules, which may replace them.
	ofRule scope = iota
	// ofMethod fields hold for the matching methods on all of the dependency's call paths.
	ofMethod
	// ofDependency fields hold for the whole dependency, so a method rule cannot have them.
	ofDependency
)

// A field is one setting of a policy.Budget, as the file spells it.
type field struct {
	name, goName string
	scope        scope
	// read returns what the value does to a budget, or nil after it has reported an error.
	read func(document.Value) func(*policy.Budget)
	// value returns the setting in the form that encoding/json should write.
	value func(*policy.Budget) any
}

type budget = policy.Budget

var safetyKind = oneOf(policy.Idempotent, policy.Keyed, policy.Confirmed, policy.Unsafe)

var (
	criticality = define("criticality", "Criticality", ofRule, oneOf(policy.High, policy.Medium, policy.Low),
		func(b *budget) *policy.Criticality { return &b.Criticality })
	total = define("totalBudgetMs", "Total", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.Total })
	timeout = define("timeoutMs", "AttemptTimeout", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.AttemptTimeout })
	maxAttempts = define("maxAttempts", "MaxAttempts", ofRule, plain(document.Value.Int),
		func(b *budget) *int { return &b.MaxAttempts })
	baseDelay = define("baseDelayMs", "BaseDelay", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.BaseDelay })
	maxDelay = define("maxDelayMs", "MaxDelay", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.MaxDelay })
	factor = define("factor", "Factor", ofRule, positive(document.Value.Float),
		func(b *budget) *float64 { return &b.Factor })
	shrinkDelays = define("shrinkDelays", "ShrinkDelays", ofRule, plain(document.Value.Bool),
		func(b *budget) *bool { return &b.ShrinkDelays })
	maxPause = define("maxPauseMs", "MaxPause", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.MaxPause })
	hedgeAfter = define("hedgeAfterMs", "HedgeAfter", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.HedgeAfter })
	safety = define("safety", "Safety", ofMethod, safetyKind,
		func(b *budget) *policy.Safety { return &b.Safety })
	defaultSafety = define("defaultSafety", "DefaultSafety", ofDependency, safetyKind,
		func(b *budget) *policy.Safety { return &b.DefaultSafety })
	longLived = define("longLived", "LongLived", ofMethod, plain(document.Value.Bool),
		func(b *budget) *bool { return &b.LongLived })
	retryOn = define("retryOn", "RetryOn", ofRule, codeList,
		func(b *budget) *[]codes.Code { return &b.RetryOn })
	exhaustedNeedsHint = define("exhaustedNeedsHint", "ExhaustedNeedsHint", ofRule, plain(document.Value.Bool),
		func(b *budget) *bool { return &b.ExhaustedNeedsHint })
	retryStatuses = define("retryStatuses", "RetryStatuses", ofRule, statusList,
		func(b *budget) *[]int { return &b.RetryStatuses })
	idleTimeout = define("idleTimeoutMs", "IdleTimeout", ofRule, milliseconds,
		func(b *budget) *time.Duration { return &b.IdleTimeout })
	replayBytes = define("replayBytes", "ReplayBytes", ofRule, positive(document.Value.Int),
		func(b *budget) *int { return &b.ReplayBytes })
	clientReplayBytes = define("clientReplayBytes", "ClientReplayBytes", ofDependency, positive(document.Value.Int),
		func(b *budget) *int { return &b.ClientReplayBytes })
	retriesOff = define("retriesOff", "RetriesOff", ofDependency, plain(document.Value.Bool),
		func(b *budget) *bool { return &b.RetriesOff })
	observe = define("observe", "Observe", ofDependency, plain(document.Value.Bool),
		func(b *budget) *bool { return &b.Observe })

	// budgetFields stand in an entry or a method rule.
	budgetFields = []*field{
		criticality, total, timeout, maxAttempts, retriesOff, observe,
		baseDelay, maxDelay, factor, shrinkDelays, maxPause,
		retryOn, exhaustedNeedsHint, retryStatuses,
		hedgeAfter, safety, defaultSafety, longLived, idleTimeout, replayBytes, clientReplayBytes,
	}

	allowanceFields = []*field{
		define("allowance.tokens", "Allowance.Tokens", ofDependency, positive(document.Value.Float),
			func(b *budget) *float64 { return &b.Allowance.Tokens }),
		define("allowance.perSuccess", "Allowance.PerSuccess", ofDependency, positive(document.Value.Float),
			func(b *budget) *float64 { return &b.Allowance.PerSuccess }),
		define("allowance.perSecond", "Allowance.PerSecond", ofDependency, positive(document.Value.Float),
			func(b *budget) *float64 { return &b.Allowance.PerSecond }),
		// Not "off", which tools that read YAML 1.1 take for the boolean.
		define("allowance.disabled", "Allowance.Disabled", ofDependency, plain(document.Value.Bool),
			func(b *budget) *bool { return &b.Allowance.Disabled }),
	}

	allFields    = slices.Concat(budgetFields, allowanceFields)
	limitFields  = []*field{maxAttempts, total, timeout}
	timingFields = []*field{maxAttempts, timeout, total, baseDelay, maxDelay, factor, shrinkDelays, hedgeAfter}
	// grpcFields mean nothing for an HTTP request.
	grpcFields = []*field{retryOn, exhaustedNeedsHint, longLived, replayBytes, clientReplayBytes}
)

func define[T any](name, goName string, s scope, k kind[T], at func(*budget) *T) *field {
	return &field{
		name: name, goName: goName, scope: s,
		read: func(v document.Value) func(*budget) {
			value, ok := k.read(v)
			if !ok {
				return nil
			}
			return func(b *budget) { *at(b) = value }
		},
		value: func(b *budget) any { return k.show(*at(b)) },
	}
}

// A setting is a field as it was written at one place.
type setting struct {
	line int
	// apply is nil if the value could not be read.
	apply func(*budget)
}

type settings map[*field]setting

func (s settings) has(f *field) bool { return s[f].line > 0 }

// budget returns a budget that holds only what s says of f.
func (s settings) budget(f *field) *budget {
	b := new(budget)
	if apply := s[f].apply; apply != nil {
		apply(b)
	}
	return b
}
