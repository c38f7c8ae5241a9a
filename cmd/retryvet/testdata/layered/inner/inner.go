package inner

import "google.golang.org/grpc"

func Serve() { grpc.NewServer() }
