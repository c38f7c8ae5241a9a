// Package again imports nothing, and knows nothing of remote calls.
package again

func Do(fn func() error) (err error) {
	for range 3 {
		if err = fn(); err == nil {
			break
		}
	}
	return err
}

func Value[T any](fn func() (T, error)) (result T, err error) {
	err = Do(func() (err error) {
		result, err = fn()
		return err
	})
	return result, err
}

type Policy[T any] struct{ Retryable func(error) bool }

func (p Policy[T]) Run(fn func(attempt int) (T, error)) (T, error) {
	for i := 0; ; i++ {
		if result, err := fn(i); !p.Retryable(err) {
			return result, err
		}
	}
}

func Traced(fn func() error) error { return fn() }

func Forever(fn func() error) {
	for {
		fn()
	}
}

func First(items []string, fn func(string) error) {
	for _, item := range items {
		if fn(item) == nil {
			return
		}
	}
}

func Excused(fn func() error) {
	for fn() != nil { //retryvet:ignore this runs only at start-up
	}
}

type Tx struct{}

func Transact(fn func(*Tx) error) {
	for fn(new(Tx)) != nil {
	}
}
