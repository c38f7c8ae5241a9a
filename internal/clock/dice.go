package clock

import (
	"context"
	"math/rand/v2"
)

type diceKey struct{}

// WithDice makes the calls under ctx draw their jitter from dice, so that a simulation can be run again with the
// same waits. Those calls must not run side by side.
func WithDice(ctx context.Context, dice *rand.Rand) context.Context {
	return context.WithValue(ctx, diceKey{}, dice)
}

// Roll returns a random number from 0 to below 1, for the jitter of a call under ctx.
func Roll(ctx context.Context) float64 {
	if dice, ok := ctx.Value(diceKey{}).(*rand.Rand); ok {
		return dice.Float64()
	}
	return rand.Float64()
}
