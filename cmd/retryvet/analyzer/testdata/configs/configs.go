package configs

import (
	"embed"
	"encoding/json"
	"fmt"

	"google.golang.org/grpc"

	"example.com/shop/configs/defaults"
)

//go:embed retry.json
var text string

var (
	//go:embed retry.json
	data []byte
	//go:embed plain.json
	plain string
	//go:embed *.json
	files embed.FS
)

func found(attempts int) {
	grpc.WithDefaultServiceConfig(`{"methodConfig": [{"retry` + `Policy": {}}]}`) // want `^library: this service config has a retryPolicy.*retrybudget import`
	grpc.WithDefaultServiceConfig(defaults.Constant)                              // want `library:`
	grpc.WithDefaultServiceConfig(defaults.Variable)                              // want `library:`
	grpc.WithDefaultServiceConfig(defaults.Build("[]"))                           // want `library:`
	grpc.WithDefaultServiceConfig(text)                                           // want `library:`
	grpc.WithDefaultServiceConfig(string(data))                                   // want `library:`

	config := `{"methodConfig": [{`
	config += fmt.Sprintf(`"retryPolicy": {"maxAttempts": %d}}]}`, attempts)
	grpc.WithDefaultServiceConfig(config) // want `library:`

	read, _ := files.ReadFile("retry.json")
	grpc.WithDefaultServiceConfig(string(read)) // want `library:`

	encoded, _ := json.Marshal(map[string]any{"methodConfig": []any{map[string]any{"retryPolicy": attempts}}})
	grpc.WithDefaultServiceConfig(string(encoded)) // want `library:`
}

func leftAlone(elsewhere string) {
	grpc.WithDefaultServiceConfig(plain)
	grpc.WithDefaultServiceConfig(defaults.Plain)
	grpc.WithDefaultServiceConfig(elsewhere)
	grpc.WithDefaultServiceConfig(`{"methodConfig": [{"retryPolicy": null}]}`)
	fmt.Println(defaults.Constant)
}

func turnedOff() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithDefaultServiceConfig(text), grpc.WithDisableRetry()}
}
