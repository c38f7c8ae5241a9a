package idempotency

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
)

// FinishWith is for the authors of stores: it lets a handler finish its record inside its own
// transaction, so that the effect and the record commit together. Handlers call their store's wrapper,
// such as pgstore.FinishTx.
//
// ctx is the handler's, and reply has its method's type. write must do in the transaction what
// [Store.Finish] does, and fail where that would; its error is returned. For a call that holds no claim,
// as one with no key, FinishWith does nothing.
//
// From then on the record decides. If the handler fails and the transaction did commit, the caller gets
// reply all the same. If it did not, the key is released whatever the error's code, unless the error
// forbids a retry.
func FinishWith(ctx context.Context, reply proto.Message, write func(c Claim, result []byte) error) error {
	e := executionFrom(ctx)
	if e == nil {
		return nil
	}
	// A handler that calls another directly would otherwise have its record finished by that one.
	if m := descriptor.Method(e.method); m != nil && m.Output().FullName() != proto.MessageName(reply) {
		return status.Errorf(codes.Internal, "idempotency: %s replies with %s, not %T", e.method, m.Output().FullName(), reply)
	}
	e.transacted.Store(true)
	e.written.Store(nil)
	if err := write(e.claim, e.recorder.answer(reply, nil).encode(e.maxResult)); err != nil {
		return err
	}
	e.written.Store(new(keys.Fingerprint(reply)))
	return nil
}
