package debugpage

import (
	"encoding/json"
	"time"

	"github.com/retrybudget/retrybudget/policy"
)

// This file is the shape of the JSON, from which the HTML is made too. Users' scripts rely on the fields' names, so
// add to them but never change one. Every field is always present: a list may be empty, and a pointer null.
// Every string has been through printable.

type report struct {
	GeneratedAt  time.Time          `json:"generatedAt"`
	Policy       *fileReport        `json:"policy"`
	Refused      *refusalReport     `json:"refused"`
	Server       serverReport       `json:"server"`
	Dependencies []dependencyReport `json:"dependencies"`
}

type fileReport struct {
	Path       string    `json:"path"`
	LimitsPath string    `json:"limitsPath"`
	SHA256     string    `json:"sha256"`
	LoadedAt   time.Time `json:"loadedAt"`
	Age        millis    `json:"ageMs"`
}

type refusalReport struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

type serverReport struct {
	Observe     bool          `json:"observe"`
	OtherLayers []layerReport `json:"otherLayers"`
}

type layerReport struct {
	Name    string    `json:"name"`
	Method  string    `json:"method"`
	Advice  string    `json:"advice"`
	FoundAt time.Time `json:"foundAt"`
}

type dependencyReport struct {
	Name       string    `json:"name"`
	InFile     bool      `json:"inFile"`
	Attention  []concern `json:"attention"`
	Observe    bool      `json:"observe"`
	RetriesOff bool      `json:"retriesOff"`
	// AllowanceLevel runs from 0 to 1.
	AllowanceLevel *float64      `json:"allowanceLevel"`
	DownSince      *time.Time    `json:"downSince"`
	LastOutage     *outageReport `json:"lastOutage"`

	// CountsSince is the start of every counts in the dependency, and RecentSince that of all that is called recent.
	CountsSince time.Time   `json:"countsSince"`
	RecentSince time.Time   `json:"recentSince"`
	Counts      counts      `json:"counts"`
	Recent      recentCalls `json:"recent"`

	DefaultSafety   policy.Safety   `json:"defaultSafety"`
	Rules           []ruleReport    `json:"rules"`
	Methods         []methodReport  `json:"methods"`
	MethodsEvicted  uint64          `json:"methodsEvicted"`
	Replicas        []replicaReport `json:"replicas"`
	ReplicasEvicted uint64          `json:"replicasEvicted"`
	OtherLayers     []layerReport   `json:"otherLayers"`
}

type outageReport struct {
	EndedAt  time.Time `json:"endedAt"`
	Duration millis    `json:"durationMs"`
}

// counts tallies calls, not attempts.
type counts struct {
	Calls uint64 `json:"calls"`
	// Failures had the outcome "failed", and OtherErrors "answered".
	Failures    uint64         `json:"failures"`
	OtherErrors uint64         `json:"otherErrors"`
	Observed    observedCounts `json:"observed"`
}

type observedCounts struct {
	Timeout   uint64 `json:"timeout"`
	Retry     uint64 `json:"retry"`
	RetryLost uint64 `json:"retryLost"`
}

type recentCalls struct {
	Calls    uint64 `json:"calls"`
	Failures uint64 `json:"failures"`
}

type budgetReport struct {
	CallPath       string `json:"callPath"`
	AttemptTimeout millis `json:"attemptTimeoutMs"`
	Total          millis `json:"totalBudgetMs"`
	MaxAttempts    int    `json:"maxAttempts"`
	LongLived      bool   `json:"longLived"`
}

// A ruleReport is one budget of the policy. Its Method and Safety are "" if the budget does not set them.
type ruleReport struct {
	Method string        `json:"method"`
	Safety policy.Safety `json:"safety"`
	budgetReport
}

type methodReport struct {
	// Name is "" for the runs of a Do.
	Name          string         `json:"name"`
	Attention     []concern      `json:"attention"`
	Safety        policy.Safety  `json:"safety"`
	Deduplication deduplication  `json:"deduplication"`
	Budgets       []budgetReport `json:"budgets"`
	Latency       *latencyReport `json:"latency"`
	Recent        recentCalls    `json:"recent"`
	Counts        counts         `json:"counts"`
}

// A latencyReport describes recent attempts.
type latencyReport struct {
	Attempts uint64 `json:"attempts"`
	Timeouts uint64 `json:"timeouts"`
	P50      millis `json:"p50Ms"`
	P99      millis `json:"p99Ms"`
	Max      millis `json:"maxMs"`
	// CutOff is the shortest attempt that timed out. A figure that is no less than it is only a lower bound.
	CutOff *millis `json:"cutOffMs"`
}

type replicaReport struct {
	Peer       string         `json:"peer"`
	SetAside   bool           `json:"setAside"`
	LastSeenAt time.Time      `json:"lastSeenAt"`
	Recent     recentAttempts `json:"recent"`
}

type recentAttempts struct {
	Attempts uint64 `json:"attempts"`
	Failures uint64 `json:"failures"`
}

// millis is a duration that JSON shows in milliseconds, to the microsecond.
type millis time.Duration

func (m millis) MarshalJSON() ([]byte, error) {
	return json.Marshal(float64(time.Duration(m).Microseconds()) / 1000)
}
