package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
)

// scopeVariable carries the folder and the arguments of a run of retryvet to the copies of the
// program that go vet starts.
const scopeVariable = "RETRYVET_SCOPE"

// version answers go vet's -V=full. The answer becomes part of the key of go vet's cache.
//
// In Go 1.26 that key does not say whether a package was checked, or was only a dependency and had
// its findings discarded. So after "go vet ./cmd", a "go vet ./..." would pass every package that cmd
// imports. To prevent that, the answer depends on which packages were asked for. When the user runs
// go vet directly we cannot tell, so the answer is random and nothing is reused.
func version() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	program, err := os.ReadFile(self)
	if err != nil {
		return "", err
	}
	scope := os.Getenv(scopeVariable)
	if scope == "" {
		scope = rand.Text()
	}
	return fmt.Sprintf("retryvet version devel buildID=%x", sha256.Sum256(append(program, scope...))), nil
}
