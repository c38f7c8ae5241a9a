package retrybudget

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/load"
	"github.com/retrybudget/retrybudget/internal/config/watch"
	"github.com/retrybudget/retrybudget/internal/debugpage"
	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

// This file puts each version of the policy file into force.

// A dependency is what a Service keeps for one name. It stays if the name leaves the file, in case that comes back.
type dependency struct {
	retrier *policy.Retrier
	client  *interceptor.Client
	// inUse says that the program has asked for it. The Service's mu guards it.
	inUse bool
}

// use returns the dependency of that name, which later versions of the file must then keep.
func (s *Service) use(name string) (*dependency, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.file.Dependency(name); err != nil {
		return nil, &policyfile.Error{File: s.path, Message: err.Error()}
	}
	d := s.dependencies[name]
	d.inUse = true
	return d, nil
}

// apply puts a version of the file into force, or else changes nothing.
func (s *Service) apply(data []byte) error {
	file, err := load.Policy(s.path, data, s.limits)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.check(file); err != nil {
		return err
	}
	for _, d := range file.Dependencies {
		if err := s.update(d.Name, d.Set); err != nil {
			return err
		}
	}
	if s.file != nil {
		s.changes = fileformat.Changes(s.file, file)
		for _, name := range dropped(s.file.Names(), file) {
			s.metrics.OnPolicy(policy.Switches{Dependency: name}) // Its gauges would otherwise keep an alert firing.
		}
	}
	s.file = file
	s.serverObserves.Store(file.ServerObserves())
	s.metrics.OnPolicy(policy.Switches{Observe: file.ServerObserves()})
	s.page.Loaded(debugpage.File{Path: s.path, LimitsPath: s.limitsPath, Data: data, ServerObserves: file.ServerObserves(), Dependencies: file.Names()})
	return nil
}

// check finds whatever would make an update fail, before any has been made. It needs mu.
func (s *Service) check(file *fileformat.File) error {
	for _, name := range dropped(slices.Sorted(maps.Keys(s.dependencies)), file) {
		if s.dependencies[name].inUse {
			return &policyfile.Error{File: s.path, Message: fmt.Sprintf("the dependency %q is in use, so it cannot be removed until the program stops calling it", name)}
		}
	}
	for _, d := range file.Dependencies {
		if _, err := policy.NewRetrier(d.Set, policy.WithMethodCheck()); err != nil {
			return &policyfile.Error{File: s.path, Line: d.Entries[0].Line, Message: err.Error()}
		}
	}
	return nil
}

// dropped returns the names that file lacks.
func dropped(names []string, file *fileformat.File) []string {
	kept := make(map[string]bool)
	for _, name := range file.Names() {
		kept[name] = true
	}
	return slices.DeleteFunc(names, func(name string) bool { return kept[name] })
}

// update needs mu.
func (s *Service) update(name string, set *policy.Set) error {
	if d := s.dependencies[name]; d != nil {
		return d.retrier.Update(set)
	}
	retrier, err := policy.NewRetrier(set, slices.Concat([]policy.Option{
		policy.WithLogger(s.logger), policy.WithObserver(s.metrics), policy.WithObserver(s.page.Observer(name)),
	}, s.forRetriers)...)
	if err != nil {
		return err
	}
	client, err := interceptor.New(retrier)
	if err != nil {
		return err
	}
	s.page.Attach(name, retrier, func() float64 { return engine.AllowanceLevel(retrier) })
	s.dependencies[name] = &dependency{retrier: retrier, client: client}
	return nil
}

// report hears how each reload went.
func (s *Service) report(err error) {
	s.countReload(err)
	if err != nil {
		s.page.Refused(err)
	}
	watch.Log(cmp.Or(s.logger, slog.Default()).With("file", s.path), s.changes, err) // Only this goroutine writes the changes.
}
