package debugpage

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestThePageCanOnlyBeRead(t *testing.T) {
	for verb, want := range map[string]int{"GET": 200, "HEAD": 200, "POST": 405, "PUT": 405, "DELETE": 405, "OPTIONS": 405} {
		w := request(New(), verb, "/")
		assert.Equal(t, want, w.Code, verb)
		assert.Equal(t, verb == "HEAD", w.Body.Len() == 0, verb)
		assert.Equal(t, want == 405, w.Header().Get("Allow") == "GET, HEAD", verb)
		assert.Equal(t, "no-store", w.Header().Get("Cache-Control"))
		assert.Equal(t, "nosniff", w.Header().Get("X-Content-Type-Options"))
	}
	assert.Equal(t, "application/json", request(New(), "GET", "/?format=json").Header().Get("Content-Type"))
	assert.Equal(t, http.StatusBadRequest, request(New(), "GET", "/?format=xml").Code)
}

func TestTheSecurityPolicyAllowsOnlyTheStyleSheetAsServed(t *testing.T) {
	w := request(New(), "GET", "/")
	style := regexp.MustCompile(`(?s)<style>(.+)</style>`).FindSubmatch(w.Body.Bytes())
	require.NotNil(t, style)
	hash := sha256.Sum256(style[1])
	assert.Regexp(t, "^default-src 'none'; style-src 'sha256-"+regexp.QuoteMeta(base64.StdEncoding.EncodeToString(hash[:]))+"';",
		w.Header().Get("Content-Security-Policy"))
}

// Users' scripts read these names, so testdata/report.json may gain fields but must never lose or rename one.
func TestTheJSONKeepsItsFields(t *testing.T) {
	want, err := os.ReadFile("testdata/report.json")
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) {
		p, b := New(), policy.WebRequest()
		b.Observe, b.DefaultSafety = true, policy.Confirmed
		f := add(t, p, "ledger", b, rule(post, policy.Keyed, time.Second))
		p.Loaded(File{Path: "retry.yaml", LimitsPath: "org.yaml", Data: []byte("abc"), ServerObserves: true, Dependencies: []string{"ledger"}})
		time.Sleep(10 * time.Minute)
		p.Refused(errors.New("line 3: unknown field"))
		f.allowance = 0.75
		f.calls(6, success(post, 10*time.Millisecond))
		f.calls(3, failure(post, 1500*time.Millisecond))
		f.calls(2, junk(post))
		for i, change := range []policy.Change{policy.ChangeTimeout, policy.ChangeRetry, policy.ChangeRetryLost} {
			for range i + 1 {
				f.observed(post, change)
			}
		}
		f.OnReplica(t.Context(), policy.ReplicaChange{Peer: peer, SetAside: true})
		for _, change := range []policy.DependencyChange{{Down: true}, {DownFor: 2 * time.Second}, {Down: true}} {
			f.OnDependency(t.Context(), change)
		}
		f.OnSecondLayer(t.Context(), policy.SecondLayer{Name: "grpc-go", Method: post, Advice: "remove its retryPolicy"})
		p.ServerObserver().OnSecondLayer(t.Context(), policy.SecondLayer{Name: "envoy", Method: "GET /*", Advice: "turn its retries off"})
		assert.JSONEq(t, string(want), get(t, p, "/?format=json"))
	})
}

func TestTheDocsNameEveryJSONField(t *testing.T) {
	example, err := os.ReadFile("testdata/report.json")
	require.NoError(t, err)
	docs, err := os.ReadFile("../../docs/debug-page.md")
	require.NoError(t, err)
	names := regexp.MustCompile(`"(\w+)":`).FindAllStringSubmatch(string(example), -1)
	require.NotEmpty(t, names)
	for _, name := range names {
		assert.Contains(t, string(docs), "`"+name[1]+"`")
	}
	for _, w := range wordings {
		assert.Contains(t, string(docs), "`"+string(w.concern)+"`")
	}
}

func TestHostileNamesStayText(t *testing.T) {
	const hostile = "\"><script>alert(1)</script>\u202e\x1b\x00\xff"
	p, b := New(), policy.WebRequest()
	b.CallPath = hostile
	f := add(t, p, hostile, b)
	add(t, p, "other")
	p.Loaded(File{Path: hostile, LimitsPath: hostile, Dependencies: []string{hostile}})
	p.Refused(errors.New(hostile))
	r := success(hostile, 0)
	r.Peer, r.Store = hostile, hostile
	f.calls(1, r)
	layer := policy.SecondLayer{Name: hostile, Dependency: hostile, Method: hostile, Advice: hostile}
	f.OnSecondLayer(t.Context(), layer)
	p.ServerObserver().OnSecondLayer(t.Context(), layer)

	html, data := get(t, p, "/"), get(t, p, "/?format=json")
	assert.Contains(t, html, `&#34;&gt;&lt;script&gt;alert(1)&lt;/script&gt;\u202e\x1b\x00\xff`)
	var decoded any
	require.NoError(t, json.Unmarshal([]byte(data), &decoded))
	assert.NotContains(t, html+data, "<script")
	for _, text := range []string{html, fmt.Sprint(decoded)} {
		assert.True(t, utf8.ValidString(text))
		assert.False(t, strings.ContainsAny(text, "\u202e\x1b\x00\ufffd"))
	}
}

func TestLongTextIsCutBetweenCharacters(t *testing.T) {
	fits := strings.Repeat("é", maxName/2)
	assert.Equal(t, fits, printable(clip(fits)))
	assert.Equal(t, "a"+fits[2:]+"…", printable(clip("a"+fits+fits)))
	assert.Len(t, printableLines(strings.Repeat("a\n", maxError)), maxError+len("…"))
}

func TestFiguresAreEasyToRead(t *testing.T) {
	for d, want := range map[time.Duration]string{
		0: "0 ms", time.Microsecond: "0.001 ms", 12345 * time.Microsecond: "12.3 ms", 999900 * time.Microsecond: "1 s",
		90 * time.Second: "90 s", time.Hour: "60 min", 30 * time.Hour: "30 h", 100 * time.Hour: "4 days",
	} {
		assert.Equal(t, want, formatDuration(d))
	}
	assert.Equal(t, "1,002,030", formatCount(1002030))
	assert.Equal(t, "<0.1%", formatShare(1, 5000))
	assert.Equal(t, "99%", formatShare(4999, 5000))
}

// A callingWriter makes calls and reloads the policy while the page is being written to it.
type callingWriter struct {
	http.ResponseWriter
	f *fed
}

func (w callingWriter) Write(body []byte) (int, error) {
	w.f.calls(1, quickSuccess(post))
	w.f.page.Loaded(File{})
	return w.ResponseWriter.Write(body)
}

// If the page held a lock while it wrote, this test would deadlock.
func TestASlowReaderHoldsUpNoCall(t *testing.T) {
	f := add(t, New(), "ledger")
	for _, target := range []string{"/", "/?format=json"} {
		f.page.ServeHTTP(callingWriter{httptest.NewRecorder(), f}, httptest.NewRequest("GET", target, nil))
	}
	assert.Equal(t, counts{Calls: 2}, f.report().Counts)
}

func TestConcurrentUseLosesNoCall(t *testing.T) {
	const workers, rounds = 6, 100
	f := add(t, New(), "ledger")
	rig.InParallel(workers, func(worker int) {
		for i := range rounds {
			f.calls(1, quickSuccess(post))
			f.calls(1, junk(fmt.Sprint("/junk/", worker, "-", i)))
			f.observed(post, policy.ChangeRetry)
			f.OnReplica(t.Context(), policy.ReplicaChange{Peer: fmt.Sprint(i), SetAside: true})
			f.OnDependency(t.Context(), policy.DependencyChange{Down: i%2 == 0})
			f.OnSecondLayer(t.Context(), policy.SecondLayer{Name: "envoy"})
			f.page.Observer(fmt.Sprint("other-", worker))
			f.page.Refused(errors.New("refused"))
			f.page.Loaded(File{Dependencies: []string{"ledger"}})
			if i == 15*worker {
				assert.Equal(t, http.StatusOK, request(f.page, "GET", "/").Code)
				assert.Equal(t, http.StatusOK, request(f.page, "GET", "/?format=json").Code)
			}
		}
	})
	assert.Equal(t, counts{Calls: workers * rounds, Observed: observedCounts{Retry: workers * rounds}}, f.method(t, post).Counts)
}
