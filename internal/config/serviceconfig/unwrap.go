package serviceconfig

import (
	"slices"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// dnsPrefix begins a service config that is published in a DNS TXT record. A list of choices follows it.
const dnsPrefix = "grpc_config="

// unwrap returns the service config in root, which may be such a list, or one choice from it.
func (im *importer) unwrap(root document.Value) (document.Value, bool) {
	choice := root
	if root.IsList() {
		switch choices, _ := root.Items(); {
		case len(choices) == 1:
			choice = choices[0]
		case len(choices) > 1:
			root.Errorf("this list, as DNS holds it, has %d choices of serviceConfig; keep the one that Go clients get", len(choices))
			return root, false
		}
	}
	fields, ok := choice.Fields()
	if i := slices.IndexFunc(fields, func(f document.Value) bool { return document.Fold(f.Name) == "serviceconfig" }); i >= 0 {
		im.notes.add(fields[i].Line, "Only what is inside serviceConfig is imported, and it applies to every client.")
		_, ok = fields[i].Fields()
		return fields[i], ok
	}
	return choice, ok
}

// explainEmpty says why a config has nothing to import.
func explainEmpty(config document.Value) {
	fields, _ := config.Fields()
	for _, f := range fields {
		for _, name := range []string{"retryPolicy", "hedgingPolicy"} {
			if document.Fold(f.Name) == document.Fold(name) {
				f.Errorf(`%s belongs to a method's config; wrap it as {"methodConfig": [{"name": [{}], "%[1]s": ...}]}`, name)
				return
			}
		}
		for _, name := range []string{"methodConfig", "retryThrottling"} {
			if document.Fold(f.Name) == document.Fold(name) && !f.IsNull() {
				f.Errorf("grpc-go ignores %q, so this config gave it no retries; write %s, and each field in it in camelCase", f.Name, name)
				return
			}
		}
	}
	config.Errorf("there is nothing to import: a gRPC service config with retries has methodConfig or retryThrottling")
}
