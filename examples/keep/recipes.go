package main

import (
	"context"
	"errors"
	"io"
	"strconv"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A reader has one recipe in each method. Each passes what it reads to handle, once and in order.
type reader struct {
	retrier *policy.Retrier
	client  testsvc.TestServiceClient
	handle  func(sequence int64) error
}

// subscribe follows a bidirectional feed from a cursor, until ctx ends or handle fails.
func (r reader) subscribe(ctx context.Context, cursor int64) error {
	return r.retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
		stream, err := r.client.Chat(ctx)
		if err != nil {
			return err
		}
		_ = stream.Send(&testsvc.ChatRequest{Sequence: cursor}) // If this fails, Recv says why.
		for {
			event, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return policy.Temporary(err) // The feed has no end, so open it again.
			} else if err != nil {
				return err
			}
			if err := r.handle(event.GetSequence()); err != nil {
				return err
			}
			cursor = event.GetSequence()
			progress()
		}
	})
}

// subscribeFromNow asks where the feed is first. A request that said "from now" would mean a later time
// whenever it was sent again, and miss the events in between.
func (r reader) subscribeFromNow(ctx context.Context) error {
	head, err := r.client.Get(ctx, &testsvc.GetRequest{Id: "head"})
	if err != nil {
		return err
	}
	cursor, err := strconv.ParseInt(head.GetValue(), 10, 64)
	if err != nil {
		return err
	}
	return r.subscribe(ctx, cursor)
}

// scan reads rows of which only some carry a resume token. It holds the others back until a token or the end
// covers them, since a rerun gets them again.
func (r reader) scan(ctx context.Context, rows int64) error {
	var token int64
	return r.retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
		stream, err := r.client.Watch(ctx, &testsvc.WatchRequest{After: token, Until: rows})
		if err != nil {
			return err
		}
		var held []int64
		for {
			row, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return r.handleAll(held)
			} else if err != nil {
				return err
			}
			if held = append(held, row.GetSequence()); hasToken(row) {
				if err := r.handleAll(held); err != nil {
					return err
				}
				held, token = nil, row.GetSequence()
				progress()
			}
		}
	})
}

// hasToken stands in for a field that the server sets now and then.
func hasToken(row *testsvc.WatchResponse) bool { return row.GetSequence()%3 == 0 }

// handleAll makes its error permanent, since a rerun would handle the earlier rows again.
func (r reader) handleAll(rows []int64) error {
	for _, row := range rows {
		if err := r.handle(row); err != nil {
			return policy.Permanent(err)
		}
	}
	return nil
}

// download reads a known number of parts. It stops at the last, so an error after that cannot fail it.
func (r reader) download(ctx context.Context, parts int64) error {
	var have int64
	return r.retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
		stream, err := r.client.Watch(ctx, &testsvc.WatchRequest{After: have, Until: parts})
		if err != nil {
			return err
		}
		for have < parts {
			part, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return io.ErrUnexpectedEOF // This is retryable.
			} else if err != nil {
				return err
			}
			if err := r.handle(part.GetSequence()); err != nil {
				return err
			}
			have++
			progress()
		}
		return nil // Keep cancels ctx, which frees the stream.
	})
}
