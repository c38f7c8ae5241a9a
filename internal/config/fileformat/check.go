package fileformat

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/timeline"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// AdvisedAttempts is the most that pass without a warning.
const AdvisedAttempts = 3

// check reports what is wrong with b, the budget at a place, and else what is unwise.
func (p *parser) check(at place, b policy.Budget) {
	p.checkProtocol(at)
	p.checkLongLived(at)
	p.checkHedge(at, b)
	p.checkCeilings(at, &b, p.ceilings, "")
	if p.limits != nil {
		p.checkCeilings(at, &b, p.limits.ceilings, p.limits.file)
		p.refuseLargeAllowance(at)
		p.refuseFinalCodes(at)
		p.refuseWholeIdempotent(at)
	}

	b.Safety = "" // checkHedge has judged it, and knows its line
	if err := b.Validate(); err != nil {
		for _, err := range unjoin(err) {
			p.reportInvalid(at, err)
		}
	} else if !at.unreadable(timingFields) {
		p.adviseOnTiming(at, b)
	}
}

func unjoin(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	}
	return []error{err}
}

// reportInvalid puts an error from Validate in the file's words, at the line that brought it about.
func (p *parser) reportInvalid(at place, err error) {
	invalid, ok := errors.AsType[*fault.Invalid](err)
	if !ok {
		p.report.Errorf(at.rule.Line, "%v", err)
		return
	}
	var involved []*field
	message := invalid.Message(func(name string) string {
		i := slices.IndexFunc(allFields, func(f *field) bool { return f.goName == name })
		if i < 0 {
			return name
		}
		involved = append(involved, allFields[i])
		return allFields[i].name
	})
	if at.unreadable(involved) {
		return
	}
	line := at.lineOf(involved)
	if line == 0 {
		if at.rule.Pattern != "" && !at.entryIsValid() {
			return
		}
		// A rule's total can move a derived value past one that the rule inherits.
		if slices.ContainsFunc(involved, at.derives) {
			line = at.rule.own[total].line
		}
	}
	if line == 0 {
		// A rule can inherit a timeout that equals the total, and add the attempts that make it wrong.
		p.report.Errorf(at.rule.Line, "%s", message)
		return
	}
	for _, f := range involved {
		if from := at.setting(f).line; from == 0 {
			message += fmt.Sprintf("; %s comes from the %s preset, so set it too", f.name, at.entry.preset.name)
		} else if from != line {
			message += fmt.Sprintf("; %s is on line %d", f.name, from)
		}
	}
	p.report.Errorf(line, "%s", message)
}

func (at place) entryIsValid() bool {
	at.rule = &at.entry.Rule
	return at.budget().Validate() == nil
}

// unreadable reports whether one of fields has an error already, from which more would only follow.
func (at place) unreadable(fields []*field) bool {
	return slices.ContainsFunc(fields, func(f *field) bool {
		s := at.setting(f)
		return s.line > 0 && s.apply == nil || at.derives(f) && at.writtenTotal() == 0
	})
}

// lineOf returns the line of the first of fields that the rule sets itself, or 0.
func (at place) lineOf(fields []*field) int {
	for _, f := range fields {
		if at.rule.own.has(f) {
			return at.rule.own[f].line
		}
		if f.scope == ofDependency {
			return at.setting(f).line
		}
	}
	return 0
}

// checkLongLived catches a false that a wider true would silently overrule.
func (p *parser) checkLongLived(at place) {
	own := at.rule.own
	if own[longLived].apply == nil || own.budget(longLived).LongLived {
		return
	}
	if wider, ok := at.dependency.longLivedBy(at.rule.Pattern); ok && wider != at.rule.Pattern {
		p.report.Errorf(own[longLived].line, "longLived is false here, but true on line %d, which covers the same methods; narrow that one",
			at.dependency.shared[wider][longLived].line)
	}
}

func (p *parser) checkHedge(at place, b policy.Budget) {
	r, d := at.rule, at.dependency
	if r.Pattern == "" || at.setting(hedgeAfter).line == 0 {
		return
	}
	s, given := d.safetyOf(r.Pattern)
	safetyLine := d.shared[given][safety].line
	switch asked := r.own.has(hedgeAfter) && b.HedgeAfter > 0; {
	case asked && isWrite(s) && given == r.Pattern:
		p.report.Errorf(r.own[hedgeAfter].line, "hedgeAfterMs is only for idempotent methods, and safety is %s on line %d; remove one",
			s, safetyLine)
	case asked && isWrite(s):
		at.warn(p.report, idleHedge, r.own[hedgeAfter].line, "hedgeAfterMs does nothing while safety is %s, from line %d; add safety: idempotent, or remove it",
			s, safetyLine)
	case asked && match.IsHTTP(r.Pattern) && !strings.HasPrefix(r.Pattern, match.AnyVerb) && isWrite(d.effectiveSafety(Method{Name: r.Pattern})):
		at.warn(p.report, idleHedge, r.own[hedgeAfter].line, "hedgeAfterMs does nothing for a write; add safety: idempotent, or remove it")
	case !r.own.has(hedgeAfter) && !isWrite(s) && b.HedgeAfter == 0 && at.entry.own.budget(hedgeAfter).HedgeAfter > 0 && at.lineBehind(timeout) > 0:
		at.warn(p.report, idleHedge, at.lineBehind(timeout), "timeoutMs ends an attempt before the hedge on line %d is due, so there is none; set hedgeAfterMs here",
			at.entry.own[hedgeAfter].line)
	}
}

// adviseOnTiming warns only where a number is written, so a preset or an inherited value raises nothing.
func (p *parser) adviseOnTiming(at place, b policy.Budget) {
	if at.rule.own.has(maxAttempts) && b.MaxAttempts > AdvisedAttempts {
		at.warn(p.report, ManyAttempts, at.rule.own[maxAttempts].line, "maxAttempts is %d; more than %d add load just when the dependency is failing, so lower it if you can",
			b.MaxAttempts, AdvisedAttempts)
	}
	// A timeout that derives from the total is meant to fill it. Its retries are for attempts that fail early.
	line := at.lineOf(timingFields)
	if line == 0 || at.derives(timeout) {
		return
	}
	// The advice is for when retries are on again.
	b.RetriesOff = false
	b.Safety, _ = at.dependency.safetyOf(at.rule.Pattern)
	// Under any other default, the proto still decides for some of the methods.
	if byDefault, _ := at.dependency.defaultSafety(); b.Safety == "" && byDefault == policy.Idempotent {
		b.Safety = policy.Idempotent
	}
	if t := timeline.Worst(b); t.Needed > b.Total {
		at.warn(p.report, AttemptsDoNotFit, line, "%d attempts of %d ms and their waits can take %v ms, and totalBudgetMs is %d; lower timeoutMs or maxAttempts, or raise the total",
			t.Allowed, b.AttemptTimeout.Milliseconds(), InMilliseconds(t.Needed), b.Total.Milliseconds())
	}
}
