package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

// A Policy is the budgets of one dependency: a [Budget], a [*Set] or a [*Retrier].
type Policy interface {
	Budgets() []Budget
}

// A Set holds one dependency's budgets by call path and method. It never changes, and is safe for
// concurrent use.
//
// A call gets its call path's most specific budget: the one for its exact method, else the longest
// pattern that matches, else the one with no Method. Safety and LongLived describe the method, so
// they are taken from all call paths: the most specific Safety that is set, and LongLived if any
// matching budget has it.
//
// The path of an HTTP rule may have the wildcards of [net/http.ServeMux]: {name}, {name...} and {$}.
// Paths are compared from the left, where a literal beats {name}, which beats "*" and {name...}.
// So "POST /a/b/*" gives /a/b/c its budget even if there is also "POST /a/{id}/c". Since neither of
// those covers the other, the second can still make the request's Safety stricter, but never laxer.
type Set struct {
	budgets []Budget
	paths   []CallPath
	rules   map[string]rule
	// index holds the keys of rules, for HTTP requests.
	index match.Index
	// longest is the length of the longest Method.
	longest int
	// shared holds the fields that belong to the dependency as a whole.
	shared   Budget
	resolved memo.Map[[]Budget]
	// routes maps each route that an HTTP request has taken to its *Budget.
	routes sync.Map
}

// A rule is what the set says about one value of Budget.Method.
type rule struct {
	byPath    map[CallPath]*Budget
	safety    Safety
	longLived bool
}

// NewSet checks the budgets and returns their Set. The first one's call path is the default.
// Each call path needs one budget with no Method.
func NewSet(budgets ...Budget) (*Set, error) {
	if len(budgets) == 0 {
		return nil, errors.New("a policy needs at least one Budget")
	}
	s := &Set{budgets: cloneBudgets(budgets), rules: make(map[string]rule)}
	var errs []error
	for i := range s.budgets {
		if err := s.add(&s.budgets[i]); err != nil {
			errs = append(errs, s.budgets[i].blame(err))
		}
	}
	if errs != nil {
		return nil, errors.Join(errs...)
	}
	for _, b := range s.budgets {
		if s.rules[""].byPath[b.CallPath] == nil {
			return nil, b.blame(errors.New("its call path also needs a budget with no Method, for all other methods"))
		}
		if safety := s.rules[b.Method].safety; b.hedgesWrite(safety) {
			return nil, b.blame(fmt.Errorf("HedgeAfter is only for idempotent methods, and another call path says %s", safety))
		}
	}
	return s, nil
}

func (s *Set) add(b *Budget) error {
	if err := b.Validate(); err != nil {
		return err
	}
	if earlier := s.index.Add(b.Method); earlier != b.Method {
		return fmt.Errorf("it matches the same requests as %s in an earlier budget; join the two, or on different call paths spell them alike", earlier)
	}
	r := s.rules[b.Method]
	if r.byPath == nil {
		r.byPath = make(map[CallPath]*Budget)
	}
	if r.byPath[b.CallPath] != nil {
		return errors.New("an earlier budget has the same CallPath and Method")
	}
	r.byPath[b.CallPath] = b
	s.longest = max(s.longest, len(b.Method))
	r.longLived = r.longLived || b.LongLived
	s.shared.RetriesOff = s.shared.RetriesOff || b.RetriesOff
	s.shared.Observe = s.shared.Observe || b.Observe
	if !slices.Contains(s.paths, b.CallPath) {
		s.paths = append(s.paths, b.CallPath)
	}
	err := agree("Safety", &r.safety, b.Safety)
	s.rules[b.Method] = r
	return errors.Join(
		err,
		agree("DefaultSafety", &s.shared.DefaultSafety, b.DefaultSafety),
		agree("Dependency", &s.shared.Dependency, b.Dependency),
		agree("Allowance", &s.shared.Allowance, b.Allowance),
		agree("ClientReplayBytes", &s.shared.ClientReplayBytes, b.ClientReplayBytes),
	)
}

// agree merges one budget's value of a field that all the budgets of a Set share. A budget may leave the field zero,
// but those that set it must set the same value.
func agree[T comparable](field string, settled *T, given T) error {
	*settled = cmp.Or(*settled, given)
	if cmp.Or(given, *settled) != *settled {
		return fmt.Errorf("%s is %+v here and %+v in an earlier budget, but holds on every call path", field, given, *settled)
	}
	return nil
}

func (b Budget) blame(err error) error {
	name := strings.Join(strings.Fields(fmt.Sprint(b.Dependency, " ", b.CallPath, " ", b.Method)), " ")
	return fmt.Errorf("budget %q: %w", name, err)
}

// Budgets returns a copy of the budgets that the set was made from.
func (s *Set) Budgets() []Budget {
	if s == nil {
		return nil
	}
	return cloneBudgets(s.budgets)
}

func cloneBudgets(budgets []Budget) []Budget {
	budgets = slices.Clone(budgets)
	for i := range budgets {
		budgets[i].RetryOn = slices.Clone(budgets[i].RetryOn)
		budgets[i].RetryStatuses = slices.Clone(budgets[i].RetryStatuses)
	}
	return budgets
}

func (s *Set) switches() Switches {
	return Switches{Dependency: s.shared.Dependency, RetriesOff: s.shared.RetriesOff, Observe: s.shared.Observe}
}

// Lookup returns the budget for a call, with every default filled in, Safety included.
// Its lists are shared: do not change them.
func (s *Set) Lookup(path CallPath, method string) Budget { return *s.lookup(path, method) }

func (s *Set) lookup(path CallPath, method string) *Budget {
	return &s.resolved.Get(method, s.resolve)[s.pathIndex(path)]
}

func (s *Set) lookupRequest(path CallPath, req Request) *Budget {
	if req.Path != "" {
		return s.lookupHTTP(path, req)
	}
	return s.lookup(path, req.Method)
}

// pathIndex returns the place of path in s.paths, or that of the default if the set has no such call path.
func (s *Set) pathIndex(path CallPath) int { return max(slices.Index(s.paths, path), 0) }

// resolve returns the method's budget on each call path.
func (s *Set) resolve(method string) []Budget {
	byDefault := s.shared.DefaultSafety
	if method == "" {
		byDefault = "" // DefaultSafety is for methods, and Do has none.
	}
	service, _ := descriptor.Split(method)
	service = strings.Clone(service[:min(len(service), descriptor.MaxName)]) // The memo must not keep a long name alive.

	name := s.ruleName(method)
	declared, _ := match.MostSpecific(name, func(pattern string) Safety { return s.rules[pattern].safety })
	longLived, _ := match.MostSpecific(name, func(pattern string) bool { return s.rules[pattern].longLived })
	budgets := make([]Budget, len(s.paths))
	for i, path := range s.paths {
		given, _ := match.MostSpecific(name, func(pattern string) *Budget { return s.rules[pattern].byPath[path] })
		budgets[i] = s.withDefaults(*given, service)
		budgets[i].Safety, budgets[i].LongLived = match.Safety(declared, descriptor.Idempotent(method), byDefault), longLived
	}
	return budgets
}

// withDefaults fills in the fields that belong to the whole dependency, and every default but Safety's.
func (s *Set) withDefaults(b Budget, defaultDependency string) Budget {
	b.Dependency = cmp.Or(s.shared.Dependency, defaultDependency)
	b.RetriesOff, b.Observe = s.shared.RetriesOff, s.shared.Observe
	b.DefaultSafety = match.Safety("", false, s.shared.DefaultSafety)
	b.Criticality = cmp.Or(b.Criticality, Medium)
	b.Factor = cmp.Or(b.Factor, clock.DefaultFactor)
	b.RetryOn = b.retryOn()
	b.ReplayBytes = cmp.Or(b.ReplayBytes, 1<<20)
	b.ClientReplayBytes = cmp.Or(s.shared.ClientReplayBytes, 64<<20)
	b.Allowance = Allowance(allowance.Settings(s.shared.Allowance).WithDefaults())
	return b
}

// ruleName returns method in the form that rules are matched against.
func (s *Set) ruleName(method string) string {
	if method == "" {
		return ""
	}
	// gRPC accepts a name without its leading slash, and such a call must not escape its rule.
	method = "/" + strings.TrimPrefix(method, "/")
	// A name from the network can be huge, so cut it short. One byte more than the longest rule is enough to match the
	// same rules, and keeps the shortened name from equalling a rule by accident.
	return method[:min(len(method), s.longest+1)]
}
