# yaml-language-server: $schema=../../policy/policyfile/limits.schema.json
# Try: go run ./cmd/retrybudget check --limits examples/org/limits.yaml examples/retry.yaml
version: 1
limits:
  maxAttempts: 3
  # These two leave room for the scheduled job step preset.
  totalBudgetMs: 300000
  timeoutMs: 90000

allow:
  # It has no writes.
  search: [all-idempotent]
