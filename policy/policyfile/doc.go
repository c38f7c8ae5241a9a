// Package policyfile reads retry budgets from a YAML or JSON file, and keeps a client in step with it.
//
//	version: 1
//	budgets:
//	  - dependency: payments
//	    callPath: web request
//	    timeoutMs: 800
//	    methods:
//	      /shop.v1.Payments/Charge: {safety: confirmed}
//
// [Load] the file, pick a [File.Dependency] and give it to interceptor.New; then [Watch] the file for
// changes. docs/policy-file.md is the format's reference, and schema.json in this directory describes
// it to editors. limits.schema.json does the same for the limits files of docs/limits.md.
package policyfile
