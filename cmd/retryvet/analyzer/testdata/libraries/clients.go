package libraries

import (
	"net/http"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafegrpc"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	retry1 "github.com/grpc-ecosystem/go-grpc-middleware/retry"
	retry2 "github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/hashicorp/go-retryablehttp"
)

var global = retryablehttp.NewClient() // want `^library: retryablehttp.NewClient retries with go-retryablehttp.*httpretry.NewTransport`

func middleware() {
	retry1.UnaryClientInterceptor(retry1.WithMax(3)) // want `^library: .* go-grpc-middleware.*DialOptions`
	retry1.StreamClientInterceptor()                 // want `library:`
	retry2.UnaryClientInterceptor(retry2.WithMax(3)) // want `library:`
	retry2.StreamClientInterceptor()                 // want `library:`

	retry2.UnaryClientInterceptor(retry2.WithMax(0))
	retry1.UnaryClientInterceptor(retry1.Disable())
	retry2.BackoffLinear(1)
}

func retryableClients() {
	retryablehttp.Get("http://shop")       // want `library:`
	_ = &retryablehttp.Client{RetryMax: 3} // want `library: this client`

	off := retryablehttp.NewClient()
	off.RetryMax = 0
	_ = &retryablehttp.Client{}
	retryablehttp.DefaultBackoff(1, 2, 3, nil)
}

func failsafeClients(r *http.Request) {
	retries := failsafehttp.NewRetryPolicyBuilder().Build()
	failsafehttp.NewRoundTripper(nil, retries)                                                // want `library:`
	failsafehttp.NewRequestWithExecutor(r, nil, failsafe.With(retries))                       // want `library:`
	failsafegrpc.NewUnaryClientInterceptor(failsafegrpc.NewRetryPolicyBuilder[any]().Build()) // want `library:`

	failsafehttp.NewRoundTripper(nil, circuitbreaker.NewWithDefaults[*http.Response]())
}
