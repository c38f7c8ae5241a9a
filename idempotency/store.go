package idempotency

import (
	"context"
	"crypto/sha256"
	"errors"
	"time"
)

// A Store keeps one record for each key. Its methods are called concurrently, from any number of
// servers, and each must be atomic. Package storetest checks an implementation.
//
// A record has a holder and a fingerprint. It is unfinished, and leased to its holder, until it is
// given a result. An unfinished record stays its holder's after the lease ends, until another takes
// it over or it expires.
//
// Renew, Finish and Release change only an unfinished record of c.Holder. For a finished one they
// return [ErrFinished], and for another's, or none, [ErrLeaseLost].
//
// A store whose records no other process can see should also have the method Local() bool, and return true,
// as the memory store does. Clients then know to retry a write only on the replica that may have run it.
// A wrapper around such a store must pass the method on.
type Store interface {
	// Claim grants c.Holder a lease if there is no record, or only an expired one. It also does if the
	// record is unfinished, has c.Fingerprint, and either its lease has ended or it is c.Holder's already.
	// Otherwise it changes nothing and describes the record. It does not wait for a holder.
	Claim(ctx context.Context, c Claim) (Entry, error)
	// Renew makes the lease end c.Lease from now.
	Renew(ctx context.Context, c Claim) error
	// Finish gives the record its result, which is opaque, never empty, and not changed afterwards.
	Finish(ctx context.Context, c Claim, result []byte) error
	// Release deletes the record.
	Release(ctx context.Context, c Claim) error
	// Durable reports whether every server sees the same records, and they outlive any restart.
	// Clients repeat payments on the strength of it. It is asked once.
	Durable() bool
}

var (
	// ErrLeaseLost says that a claim is no longer its holder's. It is also the [context.Cause] of a
	// handler that is cancelled for that reason.
	ErrLeaseLost = errors.New("the lease on the idempotency key was lost")
	// ErrFinished says that the holder has finished its record already.
	ErrFinished = errors.New("the idempotency record is finished already")
)

// A Claim is one call's bid for a key.
type Claim struct {
	// ID is a hash of the scope, the method and the key, so a store never handles a caller's text.
	ID [sha256.Size]byte
	// Fingerprint is a hash of the request.
	Fingerprint [sha256.Size]byte
	// Holder is random, and new for each call. It fences off the calls that held the key before. For a value of
	// [Remember], every run uses the same one, which no other record has.
	Holder [16]byte
	// Lease is how long after Claim or Renew nobody may take the record over.
	Lease time.Duration
	// Retention is how long after Claim or Finish the record expires; never while a lease runs on an
	// unfinished one. It is no shorter than Lease, and a store may add up to a thousandth to it.
	Retention time.Duration
}

// An Entry answers a [Claim]. The zero value says that another holder is at work.
type Entry struct {
	// Granted says that the caller holds the key.
	Granted bool
	// Mismatch says that the record has another fingerprint.
	Mismatch bool
	// Result is that of a finished record with the same fingerprint, else nil. The caller does not
	// change it. For a record that the store cannot read, it is empty but not nil.
	Result []byte
	// Evicted counts the records that the store has dropped before their time since it last said so.
	Evicted int
}
