# Alert rules for Prometheus. The series have the names that OpenTelemetry's Prometheus exporter gives by default.
# docs/incidents.md says what to do about each alert. The thresholds are a start.
groups:
  - name: retrybudget
    rules:
      # The wait is longer than the window, so that one burst of failures cannot page anyone.
      - alert: DependencyIsFailing
        for: 4m
        expr: |
          sum by (retrybudget_dependency) (rate(retrybudget_calls_total{retrybudget_outcome="failed"}[3m]))
            / sum by (retrybudget_dependency) (rate(retrybudget_calls_total[3m])) > 0.05
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.retrybudget_dependency }} fail, after any retries."

      - alert: ServerIsRefusingRetries
        for: 4m
        expr: sum by (job) (rate(retrybudget_server_signals_total{retrybudget_signal="refused"}[3m])) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job }} is stalled: its requests outlive their callers."

      - alert: RetriesAreAddingLoad
        for: 15m
        expr: |
          sum by (retrybudget_dependency) (rate(retrybudget_attempts_total{retrybudget_kind=~"retry|hedge"}[5m]))
            / sum by (retrybudget_dependency) (rate(retrybudget_calls_total[5m])) > 0.2
        labels: {severity: ticket}
        annotations:
          summary: "Retries and hedges add {{ $value | humanizePercentage }} to the load on {{ $labels.retrybudget_dependency }}, and may be hiding a fault."

      # The gauge stands still while no call is made, so only clients that are making calls count.
      - alert: RetryAllowanceIsLow
        for: 5m
        expr: |
          min by (retrybudget_dependency) (
            retrybudget_allowance_level_ratio < 0.5
              and on (job, instance, retrybudget_dependency) rate(retrybudget_calls_total[5m]) > 0
          )
        labels: {severity: ticket}
        annotations:
          summary: "A client has spent half its allowance for {{ $labels.retrybudget_dependency }}, so only last attempts are paid for."

      # Callers that export no metrics raise this ratio too. Leave out the methods that have such callers.
      # Streams are left out, since a client counts one only when it ends.
      - alert: RequestsAreAmplified
        for: 10m
        expr: |
          sum by (retrybudget_method) (rate(retrybudget_server_arrivals_total{retrybudget_method!="other", retrybudget_stream!="true"}[5m]))
            / (sum by (retrybudget_method) (rate(retrybudget_attempts_total{retrybudget_kind!="skipped"}[5m])) > 0) > 1.2
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.retrybudget_method }} gets {{ $value | humanize }} requests for each attempt that its clients send."

      # Each process counts each layer once, so this is no rate. It ends when the process restarts without the layer.
      - alert: SecondRetryLayer
        expr: sum by (job, retrybudget_dependency, retrybudget_layer) (retrybudget_second_layers_total) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has found the retry layer {{ $labels.retrybudget_layer }} on calls to {{ $labels.retrybudget_dependency }}."

      # The second half catches the first such retry, with which the series begins.
      - alert: RetriesMayRepeatWrites
        expr: |
          sum by (retrybudget_dependency, retrybudget_method) (
            increase(retrybudget_unacknowledged_retries_total[15m]) > 0
              or (retrybudget_unacknowledged_retries_total unless retrybudget_unacknowledged_retries_total offset 15m)
          )
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.retrybudget_method }} is retried as Keyed, but its server has never acknowledged a key."

      - alert: RetryPolicyIsStale
        for: 1m
        expr: sum by (job, retrybudget_dependency) (retrybudget_policy_stale) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has refused the latest policy file for {{ $labels.retrybudget_dependency }}, and keeps the one before."
