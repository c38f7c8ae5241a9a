package debugpage

import (
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

func TestARefusalLastsUntilAVersionIsLoaded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New()
		assert.Contains(t, get(t, p, "/"), "none has been loaded")
		p.Loaded(File{Path: "retry.yaml", Data: []byte("first")})
		first := p.report().Policy.SHA256
		time.Sleep(time.Hour)
		p.Refused(errors.New("line 3: bad\nline 4: worse"))

		assert.Equal(t, first, p.report().Policy.SHA256)
		assert.Equal(t, millis(time.Hour), p.report().Policy.Age)
		assert.Contains(t, get(t, p, "/"), "<pre>line 3: bad\nline 4: worse</pre>")

		p.Loaded(File{Path: "retry.yaml", Data: []byte("second")})
		assert.Nil(t, p.report().Refused)
		assert.NotEqual(t, first, p.report().Policy.SHA256)
		assert.Zero(t, p.report().Policy.Age)
	})
}

func TestDependenciesFollowTheFileAndThoseThatLeftItComeLast(t *testing.T) {
	p := New()
	for _, name := range []string{"a", "b", "c"} {
		add(t, p, name)
	}
	p.Loaded(File{Dependencies: []string{"c", "b"}})
	var names []string
	var inFile []bool
	for _, d := range p.report().Dependencies {
		names, inFile = append(names, d.Name), append(inFile, d.InFile)
	}
	assert.Equal(t, []string{"c", "b", "a"}, names)
	assert.Equal(t, []bool{true, true, false}, inFile)
	assert.Contains(t, get(t, p, "/"), "no longer in the file")
}

func TestCountsRestartOnlyForTheDependencyWhosePolicyChanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := New(), time.Now().UTC()
		changed, same := add(t, p, "changed"), add(t, p, "same")
		for _, f := range []*fed{changed, same} {
			f.calls(2, success(post, time.Second))
			f.observed(post, policy.ChangeTimeout)
		}
		time.Sleep(time.Minute)
		require.NoError(t, changed.retrier.Update(policy.Within(time.Minute)))
		require.NoError(t, same.retrier.Update(policy.WebRequest()))
		p.Loaded(File{})

		assert.Zero(t, changed.report().Counts)
		assert.Zero(t, changed.method(t, post).Counts)
		assert.Equal(t, start.Add(time.Minute), changed.report().CountsSince)
		assert.Equal(t, millis(time.Second), changed.method(t, post).Latency.Max)
		assert.Equal(t, counts{Calls: 2, Observed: observedCounts{Timeout: 1}}, same.method(t, post).Counts)
		assert.Equal(t, start, same.report().CountsSince)
	})
}

func TestADependencyIsDownUntilAllItsHostsAreBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, start := add(t, New(), "billing"), time.Now().UTC()
		down, back := policy.DependencyChange{Down: true}, policy.DependencyChange{DownFor: time.Minute}
		for _, change := range []policy.DependencyChange{down, down, back} {
			f.OnDependency(t.Context(), change)
			time.Sleep(time.Second)
			assert.Equal(t, &start, f.report().DownSince)
		}
		f.OnDependency(t.Context(), back)
		assert.Nil(t, f.report().DownSince)
		assert.Equal(t, &outageReport{EndedAt: time.Now().UTC(), Duration: millis(time.Minute)}, f.report().LastOutage)

		// The end of a short outage can be reported before its start.
		f.OnDependency(t.Context(), back)
		f.OnDependency(t.Context(), down)
		assert.Nil(t, f.report().DownSince)
	})
}

func TestADependencyIsShownBeforeItIsAttached(t *testing.T) {
	p := New()
	p.Observer("ledger").OnCall(t.Context(), success(post, time.Millisecond))
	assert.Contains(t, get(t, p, "/"), post)
	assert.Contains(t, get(t, p, "/?format=json"), `"allowanceLevel": null`)
}

func TestAnAllowanceThatIsNoNumberDoesNotSpoilThePage(t *testing.T) {
	f := add(t, New(), "ledger")
	f.allowance = math.NaN()
	assert.Contains(t, get(t, f.page, "/?format=json"), `"allowanceLevel": null`)
}
