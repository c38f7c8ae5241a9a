# Tools are pinned here, not in go.mod, so that users do not download them. Each builds once, into .bin.
APIDIFF       := golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5
BENCHSTAT     := golang.org/x/perf/cmd/benchstat@v0.0.0-20260908200009-22c9c6c9d4da
BUF           := github.com/bufbuild/buf/cmd/buf@v1.75.0
GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
GEN_GO        := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
GEN_GRPC      := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2

BIN := $(CURDIR)/.bin
export PATH := $(BIN):$(PATH)
MODULE  := github.com/retrybudget/retrybudget
MODULES := . bench integration_test/outside cmd/retryvet

.PHONY: test lint generate tidy clean-tree worlds world observing bench bench-load bench-cost bench-processor soak install-check versions cross-build apidiff compat grpc-js outside retryvet

test:
	go test -race ./...

lint: $(BIN)/golangci-lint $(BIN)/buf
	for m in $(MODULES); do (cd $$m && go build ./... && go vet ./... && $(BIN)/golangci-lint run ./...) || exit 1; done
	$(BIN)/buf lint

generate: $(BIN)/buf $(BIN)/protoc-gen-go $(BIN)/protoc-gen-go-grpc
	$(BIN)/buf generate

tidy:
	for m in $(MODULES) cmd/retryvet/analyzer/testdata; do (cd $$m && go mod tidy) || exit 1; done

# Fails if generated code or a go.mod is out of date. It needs a tree with nothing uncommitted.
clean-tree: generate tidy
	@test -z "$$(git status --porcelain)" || { git status --short; git --no-pager diff; exit 1; }

# make worlds WORLDS=1000 SEED=5001 prints the tables for those seeds, and PLOT=docs/worlds.svg draws the first.
# make world SEED=17 tells what happens in one.
WORLDS := 100
SEED   := 1
worlds:
	cd bench && go test -run TestWorlds -timeout 0 -worlds $(WORLDS) -seed $(SEED) -tables '$(TABLES)' -plot '$(abspath $(PLOT))'

world:
	cd bench && go test -run TestReplay -seed $(SEED) -tables '$(or $(TABLES),grpc)'

# Checks in the same worlds that observing changes nothing, and foretells the timeouts.
observing:
	cd bench && go test -run TestObserving -timeout 0 -worlds $(WORLDS) -seed $(SEED)

bench: bench-load bench-cost bench-processor

bench-load:
	cd bench && go test -run Compare -chart ../docs/chart.svg

# The rounds take turns between the libraries, so that a machine's drift hits them alike.
bench-cost: $(BIN)/benchstat
	cd bench && go test -c -o $(BIN)/bench.test
	for round in $$(seq 30); do $(BIN)/bench.test -test.run '^$$' -test.bench 'Alone|Handler|Unary|Stream|BenchmarkHTTP' -test.benchtime 200ms || exit 1; done > $(BIN)/cost.txt
	$(BIN)/benchstat -col /lib $(BIN)/cost.txt

bench-processor:
	cd bench && go test -run '^$$' -bench ProcessorTime -benchtime 60x -timeout 30m

CALLS := 1000000
soak:
	cd bench && go run ./soak -calls $(CALLS)

grpc-js:
	cd integration_test/grpcjs && npm ci --ignore-scripts --no-audit --no-fund && RETRYBUDGET_GRPC_JS=1 go test -race -count 1 .

# These simulate hours of traffic to test Prometheus rules, so the race detector would only make them slow.
SCENES := Page|Alert|Dashboard|RecordedLink|PauseSheds
outside:
	cd integration_test/outside && go test -race -skip '$(SCENES)' ./... && go test -run '$(SCENES)' -timeout 30m ./...

# Its tests also run it on the examples. They build other modules, whose changes Go's test cache cannot see.
retryvet:
	cd cmd/retryvet && go test -count 1 ./...

install-check:
	.ci/install-check

versions:
	.ci/versions

cross-build:
	for target in windows/amd64 darwin/arm64; do GOOS=$${target%/*} GOARCH=$${target#*/} go build ./... || exit 1; done

# The commits that the working tree must stay compatible with.
RELEASES := $(shell cat .ci/released)
# Runs the command $(1) once for each release, which is unpacked in the directory $old.
FOR_EACH_RELEASE = for release in $(RELEASES); do (set -e; echo "-- release $$release"; \
	old=$$(mktemp -d); trap 'rm -rf "$$old"' EXIT; \
	git archive -o "$$old/tree.tar" $$release; tar -xf "$$old/tree.tar" -C "$$old"; $(1)); [ $$? = 0 ] || exit 1; done

# Fails if the working tree changes an exported name in a way that breaks a program. The examples are commands,
# which no program can import, so one may be replaced. compat builds the released ones against today's code.
apidiff: $(BIN)/apidiff
	@$(call FOR_EACH_RELEASE, \
	rm -r "$$old/examples"; \
	(cd "$$old" && $(BIN)/apidiff -m -w api $(MODULE) 2>log || { cat log; exit 1; }); \
	$(BIN)/apidiff -m "$$old/api" $(MODULE) >"$$old/changes" 2>"$$old/log" || { cat "$$old/log"; exit 1; }; \
	cat "$$old/changes"; ! grep -q '^Incompatible changes' "$$old/changes")

compat: apidiff
	@$(call FOR_EACH_RELEASE, .ci/compat "$$old")

$(BIN)/apidiff: TOOL := $(APIDIFF)
$(BIN)/benchstat: TOOL := $(BENCHSTAT)
$(BIN)/buf: TOOL := $(BUF)
$(BIN)/golangci-lint: TOOL := $(GOLANGCI_LINT)
$(BIN)/protoc-gen-go: TOOL := $(GEN_GO)
$(BIN)/protoc-gen-go-grpc: TOOL := $(GEN_GRPC)
$(BIN)/%: Makefile
	GOBIN=$(BIN) go install $(TOOL) && touch $@
