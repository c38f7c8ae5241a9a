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
//
// # Spelling
//
// Field names must be exact, but values may take other common forms. For example, web_request is read as "web
// request", unavailable and 14 as UNAVAILABLE, "800" as a number, and yes as true. A method may lack its leading
// slash. YAML anchors and merges, comments in JSON, CRLF and a byte-order mark are accepted. $schema and fields that
// start with x- are ignored. A service that calls nothing
// can write "budgets: []", or only observe.
//
// # Rules
//
// The most specific safety on any call path wins, and a method is long-lived if anything that matches it says so.
// Contradictions are errors. A rule drops an inherited hedgeAfterMs if it is for a write, or if its timeout comes
// first.
//
// In an HTTP rule, a wildcard is a whole segment, and its name is a Go identifier that the path uses once.
// /files/{path...} and /files/* match /files/ and all beneath it, but not /files. /files/{$} and /files/ match only
// /files/. /charges/{id}* matches /charges/7 and all beneath it. Names do not affect matching, so two spellings of
// one path are duplicates, and a dependency must spell a rule the same way on all its call paths. Inside a YAML flow
// mapping, quote a rule that has a wildcard.
//
// From lax to strict, the order of safety is idempotent, keyed, confirmed, unsafe. With these rules, POST
// /charges/test/refund gets one attempt and is unsafe. To choose another safety for it, give it a rule of its own.
//
//	POST /charges/test/*:      {safety: idempotent, maxAttempts: 1}
//	POST /charges/{id}/refund: {safety: unsafe}
//
// # Limits files
//
// limits is required, and may be empty. An exception lifts no ceiling, and acceptWarnings grants none. observe and
// retriesOff are always allowed, and excuse nothing. For the exception all-idempotent, a service, a version, a root
// such as /api, a single letter and an unfinished first segment do not count as the name of a method or resource.
package policyfile
