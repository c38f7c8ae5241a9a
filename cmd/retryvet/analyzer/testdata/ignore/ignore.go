package ignore

import "google.golang.org/grpc"

func directives() {
	grpc.NewServer() //retryvet:ignore it serves only health checks

	//retryvet:ignore it serves only health checks
	grpc.NewServer()

	// retryvet:ignore a space is fine
	grpc.NewServer()

	//retryvet:ignore this is too far above

	grpc.NewServer() // want `NewServer$`

	//retryvet:ignore
	grpc.NewServer() // want `\(//retryvet:ignore needs a reason\)$`

	//retryvet:ignored is some other word
	grpc.NewServer() // want `NewServer$`
}
