package fileformat

import (
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// An ownership is a guess at which dependency serves which service, since a file does not say.
type ownership struct {
	// named holds the dependencies whose names resemble each service's, and ruled those that have rules for it.
	// Both are in the file's order.
	named, ruled map[string][]*Dependency
	// placed holds the dependencies that stand in either, or are called over HTTP.
	placed map[*Dependency]bool
}

func (f *File) ownership(methods []Method) ownership {
	o := ownership{make(map[string][]*Dependency), make(map[string][]*Dependency), make(map[*Dependency]bool)}
	add := func(to map[string][]*Dependency, service string, d *Dependency) {
		if service != "" && !slices.Contains(to[service], d) {
			to[service], o.placed[d] = append(to[service], d), true
		}
	}
	services := slices.CompactFunc(slices.Clone(methods), func(a, b Method) bool { return a.service() == b.service() })
	for _, d := range f.Dependencies {
		o.placed[d] = d.SpeaksHTTP()
		for _, m := range services {
			if resembles(d.Name, m.service()) {
				add(o.named, m.service(), d)
			}
		}
		for at := range d.places() {
			add(o.ruled, ruleService(at.rule), d)
		}
	}
	return o
}

// resembles is true of "ledger", "ledger-eu" and "bank.v1.LedgerService" for the service of that last name.
func resembles(dependency, service string) bool {
	short := document.Fold(service[strings.LastIndex(service, ".")+1:])
	short = strings.TrimSuffix(short, "service")
	return short != "" && strings.Contains(document.Fold(dependency), short)
}

// ruleService returns the service that a rule is for, or "" if it may cover several.
func ruleService(r *Rule) string {
	service, method := descriptor.Split(r.Pattern)
	if method == "" || match.IsHTTP(r.Pattern) {
		return ""
	}
	return service
}

// owner returns d, unless another dependency has a better claim to the service.
func (o ownership) owner(d *Dependency, service string) *Dependency {
	switch named, ruled := o.named[service], o.ruled[service]; {
	case slices.Contains(named, d), len(named)+len(ruled) == 0:
		return d
	case len(named) > 0:
		return named[0]
	default:
		return ruled[0]
	}
}

// calls reports whether d may be called for a service. One of which nothing is known may be called for any
// service that no other dependency claims.
func (o ownership) calls(d *Dependency, service string) bool {
	if !o.placed[d] {
		return len(o.named[service])+len(o.ruled[service]) == 0
	}
	return slices.Contains(o.named[service], d) || slices.Contains(o.ruled[service], d)
}
