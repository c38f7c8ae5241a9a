package policy

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

const (
	mostAttempts = 8
	ceilingName  = "RETRYBUDGET_MAX_ATTEMPTS"
)

// Validate returns an error that names each field that is wrong, or nil.
func (b Budget) Validate() error {
	var c checks
	wildcardErr := match.CheckWildcards(b.Method)
	c.need(wildcardErr == nil, "Method", "%q is malformed: %v", b.Method, wildcardErr)
	c.need(b.Method == "" || match.Valid(b.Method) || wildcardErr != nil,
		"Method", "must be /pkg.Service/Method, or the start of one and then *, or for HTTP like POST /v1/orders/*, not %q", b.Method)
	c.need(slices.Contains([]Criticality{"", Low, Medium, High}, b.Criticality),
		"Criticality", "must be low, medium or high, not %q", b.Criticality)
	c.needSafety("Safety", b.Safety)
	c.needSafety("DefaultSafety", b.DefaultSafety)

	c.need(b.MaxAttempts >= 1 && b.MaxAttempts <= mostAttempts,
		"MaxAttempts", "must be 1 to %d, the first attempt included, not %d", mostAttempts, b.MaxAttempts)
	c.need(b.Total > 0, "Total", "must be positive, not %v", b.Total)
	c.need(b.AttemptTimeout > 0, "AttemptTimeout", "must be positive, not %v", b.AttemptTimeout)
	c.needOrder(b.Total <= 0 || b.AttemptTimeout < b.Total || b.AttemptTimeout == b.Total && b.MaxAttempts == 1,
		"AttemptTimeout", b.AttemptTimeout, "less than", "Total", b.Total)

	c.need(b.BaseDelay >= 0, "BaseDelay", "must not be negative, and is %v", b.BaseDelay)
	c.needOrder(b.MaxDelay >= max(b.BaseDelay, 0), "MaxDelay", b.MaxDelay, "at least", "BaseDelay", b.BaseDelay)
	c.need(zeroOrAtLeast(b.Factor, 1), "Factor", "must be a finite number of at least 1, not %v", b.Factor)
	c.need(b.MaxPause >= 0, "MaxPause", "must not be negative, and is %v", b.MaxPause)
	for _, code := range b.RetryOn {
		c.need(code > codes.OK && code <= codes.Unauthenticated, "RetryOn", "holds %v, which is no error code", code)
	}
	for _, code := range b.RetryStatuses {
		c.need(code >= wire.FirstErrorStatus && code <= wire.LastStatus, "RetryStatuses", "holds %d, which is no HTTP error status", code)
	}

	c.need(b.IdleTimeout >= 0, "IdleTimeout", "must not be negative, and is %v", b.IdleTimeout)
	c.need(b.HedgeAfter >= 0, "HedgeAfter", "must not be negative, and is %v", b.HedgeAfter)
	c.needOrder(b.HedgeAfter <= 0 || b.HedgeAfter < b.AttemptTimeout,
		"HedgeAfter", b.HedgeAfter, "less than", "AttemptTimeout", b.AttemptTimeout)
	if b.hedgesWrite(b.Safety) {
		c = append(c, &fault.Invalid{
			Field: "HedgeAfter", Problem: "is only for idempotent methods, and", Other: "Safety", OtherValue: "is " + string(b.Safety),
		})
	}

	c.need(b.ReplayBytes >= 0, "ReplayBytes", "must not be negative, and is %d", b.ReplayBytes)
	c.need(b.ClientReplayBytes >= 0, "ClientReplayBytes", "must not be negative, and is %d", b.ClientReplayBytes)
	return errors.Join(append(c, b.Allowance.check()...)...)
}

// Validate returns an error that names each field that is wrong, or nil.
func (a Allowance) Validate() error { return errors.Join(a.check()...) }

func (a Allowance) check() checks {
	var c checks
	c.need(zeroOrAtLeast(a.Tokens, 2), "Allowance.Tokens", "must be a finite number of at least 2, not %v", a.Tokens)
	c.need(zeroOrAtLeast(a.PerSuccess, 0), "Allowance.PerSuccess", "must be finite and positive, not %v", a.PerSuccess)
	c.need(zeroOrAtLeast(a.PerSecond, 0), "Allowance.PerSecond", "must be finite and positive, not %v", a.PerSecond)
	return c
}

// hedgesWrite reports whether b is a method rule that asks to hedge a method of the given safety.
// A budget for every method may: it hedges the reads among them.
func (b Budget) hedgesWrite(safety Safety) bool {
	return b.Method != "" && b.HedgeAfter > 0 && safety != "" && safety != Idempotent
}

func zeroOrAtLeast(v, least float64) bool { return v == 0 || v >= least && !math.IsInf(v, 1) }

type checks []error

func (c *checks) need(ok bool, field, format string, args ...any) {
	if !ok {
		*c = append(*c, &fault.Invalid{Field: field, Problem: fmt.Sprintf(format, args...)})
	}
}

// needOrder is need for two durations, of which the first must stand in some relation to the other.
func (c *checks) needOrder(ok bool, field string, value time.Duration, relation, other string, otherValue time.Duration) {
	if !ok {
		*c = append(*c, &fault.Invalid{
			Field: field, Problem: fmt.Sprintf("(%v) must be %s", value, relation), Other: other, OtherValue: fmt.Sprintf("(%v)", otherValue),
		})
	}
}

func (c *checks) needSafety(field string, s Safety) {
	c.need(slices.Contains([]Safety{"", Idempotent, Keyed, Confirmed, Unsafe}, s),
		field, "must be idempotent, keyed, confirmed or unsafe, not %q", s)
}

// checkMethods catches a misspelt method, which would silently lose its Safety.
func checkMethods(budgets []Budget) error {
	for _, b := range budgets {
		_, pattern := match.SplitHTTP(b.Method)
		name, _ := descriptor.Split(pattern)
		service := descriptor.Service(name)
		if service == nil {
			continue
		}
		names := make([]string, service.Methods().Len())
		for i := range names {
			names[i] = string(service.Methods().Get(i).Name())
		}
		if !slices.ContainsFunc(names, func(m string) bool { return match.Covers(pattern, "/"+name+"/"+m) }) {
			return fmt.Errorf("the rule for %s matches no method of %s, which has %s", b.Method, name, strings.Join(names, ", "))
		}
	}
	return nil
}

// ceiling reads the operator's limit on attempts.
func ceiling() (int, error) {
	text := strings.TrimSpace(os.Getenv(ceilingName))
	if text == "" {
		return mostAttempts, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 || n > mostAttempts {
		return 0, fmt.Errorf("%s must be a whole number from 1 (no retries) to %d, not %q", ceilingName, mostAttempts, text)
	}
	return n, nil
}
