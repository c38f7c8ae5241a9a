# yaml-language-server: $schema=../policy/policyfile/schema.json
# Try: go run ./cmd/retrybudget explain examples/retry.yaml shop /retrybudget.testsvc.v1.TestService/Charge
version: 1
budgets:
  - dependency: shop
    callPath: web request
    totalBudgetMs: 3000
    timeoutMs: 800
    defaultSafety: unsafe
    methods:
      /retrybudget.testsvc.v1.TestService/Charge: {safety: confirmed}
      /retrybudget.testsvc.v1.TestService/Get: {hedgeAfterMs: 50}
      /retrybudget.testsvc.v1.TestService/Watch: {longLived: true}

  - dependency: shop
    callPath: scheduled job step

  # The timeout and the delays follow from the total.
  - dependency: search
    preset: within
    totalBudgetMs: 2000
