package main

import (
	"context"
	"strconv"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const perStream = 4

var errBroken = status.Error(codes.Unavailable, "the stream broke")

// An unreliable server sends at most four messages on a stream.
type unreliable struct {
	testsvc.UnimplementedTestServiceServer
	chats atomic.Int64
}

// Get says where the feed is. It moves on with each subscription.
func (u *unreliable) Get(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return &testsvc.GetResponse{Value: strconv.FormatInt(100+u.chats.Load(), 10)}, nil
}

// Chat takes turns to break before its first event, to break after its last, and to end cleanly.
func (u *unreliable) Chat(stream testsvc.TestService_ChatServer) error {
	from, err := stream.Recv()
	if err != nil {
		return err
	}
	turn := u.chats.Add(1) % 3
	for n := int64(1); n <= perStream && turn != 1; n++ {
		if err := stream.Send(&testsvc.ChatResponse{Sequence: from.GetSequence() + n}); err != nil {
			return err
		}
	}
	if turn == 0 {
		return nil
	}
	return errBroken
}

// Watch breaks whenever it has sent four rows, even if they were the last.
func (*unreliable) Watch(req *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
	for n := req.GetAfter() + 1; n <= req.GetUntil(); n++ {
		if err := stream.Send(&testsvc.WatchResponse{Sequence: n}); err != nil {
			return err
		}
		if n == req.GetAfter()+perStream {
			return errBroken
		}
	}
	return nil
}
