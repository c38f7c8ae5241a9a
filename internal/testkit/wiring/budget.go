package wiring

import "github.com/retrybudget/retrybudget/policy"

// Web returns WebRequest with changes.
func Web(changes ...func(*policy.Budget)) policy.Budget {
	b := policy.WebRequest()
	for _, change := range changes {
		change(&b)
	}
	return b
}

// Safety returns a change for Web that sets the budget's Safety.
func Safety(s policy.Safety) func(*policy.Budget) { return func(b *policy.Budget) { b.Safety = s } }
