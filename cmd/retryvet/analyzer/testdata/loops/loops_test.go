package loops

import "google.golang.org/grpc"

func testsAreLeftAlone() {
	for ping() != nil {
		grpc.NewServer()
	}
}
