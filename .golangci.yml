version: "2"
run:
  allow-parallel-runners: true
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - exhaustive
    - gocritic
    - nilerr
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
  settings:
    errcheck:
      exclude-functions:
        - (*github.com/retrybudget/retrybudget.Service).Close # It returns an error only to be an io.Closer.
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    testifylint:
      disable:
        - require-error # a failed assert.Error lets the test show its other failures too
  exclusions:
    generated: lax
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/retrybudget/retrybudget
