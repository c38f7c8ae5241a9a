package fault

// Invalid is a setting that is wrong. The names of fields stand apart from the text, so that a policy file
// can give them its own spelling and point at their lines.
type Invalid struct {
	// Field is the name in policy.Budget, such as "MaxAttempts" or "Allowance.Tokens".
	Field   string
	Problem string
	// Other is the field that Field conflicts with, if any. In the message it follows Problem, and
	// OtherValue follows it.
	Other, OtherValue string
}

func (e *Invalid) Error() string { return e.Message(func(field string) string { return field }) }

// Message returns the error's text, with each field's name as spell gives it.
func (e *Invalid) Message(spell func(field string) string) string {
	text := spell(e.Field) + " " + e.Problem
	if e.Other != "" {
		text += " " + spell(e.Other) + " " + e.OtherValue
	}
	return text
}
