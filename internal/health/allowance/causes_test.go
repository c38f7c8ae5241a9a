package allowance

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var errQuota, errFull = errors.New("over quota"), errors.New("full")

func refuseAgain(cs *Causes, refusal error, times int, at time.Time) {
	for range times {
		cs.RefusedAgain(refusal, at)
	}
}

func TestACauseIsHopelessAfterTenRefusedRetriesAndASecond(t *testing.T) {
	var cs Causes
	start := time.Now()
	refuseAgain(&cs, errQuota, 9, start)
	assert.False(t, cs.Hopeless(errQuota, start.Add(time.Hour)))
	refuseAgain(&cs, errQuota, 1, start)
	assert.False(t, cs.Hopeless(errQuota, start.Add(time.Second-1)))
	assert.True(t, cs.Hopeless(errQuota, start.Add(time.Second)))
	assert.False(t, cs.Hopeless(errFull, start.Add(time.Second)))
}

func TestOneRescueKeepsACauseHopefulForAMinute(t *testing.T) {
	var cs Causes
	start := time.Now()
	cs.Rescued(errFull, start)
	refuseAgain(&cs, errFull, 1000, start)
	assert.False(t, cs.Hopeless(errFull, start.Add(time.Minute-1)))
	assert.True(t, cs.Hopeless(errFull, start.Add(time.Minute)))
}

func TestCausesWithEverNewTextsStayFew(t *testing.T) {
	var cs Causes
	for n := range 1000 {
		cs.RefusedAgain(fmt.Errorf("request %d is over quota", n), time.Now())
	}
	assert.LessOrEqual(t, len(cs.byText), mostCauses)
}
