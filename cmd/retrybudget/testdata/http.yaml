version: 1
budgets:
  - dependency: billing
    callPath: web request
    retryStatuses: [429, 502-504]
    methods:
      POST /v1/charges: {safety: keyed}
      POST /v1/search: {safety: idempotent}
      ANY /v1/reports/*: {timeoutMs: 9000, totalBudgetMs: 30000}
