package engine

import (
	"reflect"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newPlace() place { return place{request: reflect.ValueOf(new([64]byte))} }

// countRefusal stores an operation that has one refusal more than the one at p.
func countRefusal(o *Operations, p place, now time.Time) {
	o.keep(p, now, func(stored *operation) *operation {
		op := operation{origin: new(origin)}
		if stored != nil {
			op = *stored
		}
		op.refused, op.ends = op.refused+1, now.Add(operationLife)
		return &op
	})
}

func TestOperationsLoseNoUpdateWhileOthersComeAndGo(t *testing.T) {
	var (
		o  Operations
		wg sync.WaitGroup
	)
	common, now := newPlace(), time.Now()
	for range 8 {
		wg.Go(func() {
			for range 500 {
				own := newPlace()
				countRefusal(&o, own, now)
				countRefusal(&o, common, now)
				if op := o.find(own, now); assert.NotNil(t, op) {
					o.forget(own, op.origin)
				}
				runtime.KeepAlive(own)
			}
		})
	}
	wg.Wait()
	op := o.find(common, now)
	require.NotNil(t, op)
	assert.Equal(t, 8*500, op.refused)
	assert.EqualValues(t, 1, o.size.Load())
	runtime.KeepAlive(common)
}

func TestALookupSweepsOutTheOperationsThatHaveEnded(t *testing.T) {
	var o Operations
	now := time.Now()
	for range 100 {
		countRefusal(&o, newPlace(), now)
	}
	assert.Nil(t, o.find(newPlace(), now.Add(operationLife+time.Second)))
	assert.Zero(t, o.size.Load())
}

func TestABurstOfFailuresSweepsOutTheRequestsThatAreGone(t *testing.T) {
	var o Operations
	now := time.Now()
	for range 20 {
		for range 100 {
			countRefusal(&o, newPlace(), now)
		}
		runtime.GC()
	}
	assert.Less(t, o.size.Load(), int64(500))
}
