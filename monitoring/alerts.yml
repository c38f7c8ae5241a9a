# Rules for Prometheus. The series have the names that OpenTelemetry's Prometheus exporter gives by default.
# The thresholds are a start. Point the first runbook_url at your copy of the runbook; the other alerts share it.
groups:
  - name: retrybudget
    # Two of the rules read their own last result, and so move one service along a chain each time that they run.
    interval: 30s
    rules:
      # A failure travels up a chain, so every service above a dead one fails too. The recording rules find the lowest
      # one. A service is spared its page only when its failures are traced to a dependency that gets a page instead.
      # Optional calls explain nothing, and canceled calls count only beneath callers that time out. If a service answers
      # Internal for its failed dependency, and its caller turns that into Unavailable, that caller pages too.

      - record: retrybudget:calls:rate3m
        expr: sum by (job, retrybudget_dependency, retrybudget_outcome, retrybudget_reason, retrybudget_optional) (rate(retrybudget_calls_total[3m])) > 0

      - record: retrybudget:failing:ratio
        expr: |
          sum by (retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_outcome="failed"})
            / sum by (retrybudget_dependency) (retrybudget:calls:rate3m) > 0.05

      # Which job serves which dependency? It is the job of the same name, with or without a "namespace/" before it.
      - record: retrybudget:link
        labels: {by: name}
        expr: label_replace(group by (job) (retrybudget_calls_total or retrybudget_server_arrivals_total), "retrybudget_dependency", "$1", "job", "(?:.*/)?(.+)")

      # It is also the only job that serves a method, if that method is called under only one dependency's name.
      # A name with a star, such as "GET /*", could be anyone's.
      - record: retrybudget:link
        labels: {by: method}
        expr: |
          group by (job, retrybudget_dependency) (
            (
              group by (job, retrybudget_method) (retrybudget_server_arrivals_total{retrybudget_method!~"other|.*[*]"})
                and on (retrybudget_method) count by (retrybudget_method) (group by (job, retrybudget_method) (retrybudget_server_arrivals_total)) == 1
            ) * on (retrybudget_method) group_left (retrybudget_dependency) (
              group by (retrybudget_dependency, retrybudget_method) (retrybudget_calls_total)
                and on (retrybudget_method) count by (retrybudget_method) (group by (retrybudget_dependency, retrybudget_method) (retrybudget_calls_total)) == 1
            )
          ) unless on (job, retrybudget_dependency) retrybudget_calls_total

      # This takes in the links that you record yourself, as docs/metrics.md shows.
      - record: retrybudget:serves
        expr: group by (job, retrybudget_dependency) (retrybudget:link)

      # These are the calls to a dependency that need explaining. If few fail, the canceled ones count too: when a caller
      # at the top times out, the HTTP calls beneath it are only canceled.
      - record: retrybudget:lost:rate3m
        expr: |
          (sum by (retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_outcome="failed"}) and retrybudget:failing:ratio)
            or sum by (retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_outcome=~"failed|canceled"})

      # The same for the job that serves them. Calls that a pause held back never reached it, so the attempts are a limit.
      - record: retrybudget:job_lost:rate3m
        expr: |
          sum by (job) (retrybudget:serves * on (retrybudget_dependency) group_left () (
            sum by (retrybudget_dependency) (rate(retrybudget_attempts_total{retrybudget_kind!="skipped"}[3m])) < retrybudget:lost:rate3m
              or retrybudget:lost:rate3m
          ))

      # A job is hanging if most of its lost calls got no answer. The value is how long its callers wait.
      - record: retrybudget:job_hanging:seconds
        expr: |
          max by (job) (retrybudget:serves * on (retrybudget_dependency) group_left () (
            (
              sum by (retrybudget_dependency) (rate(retrybudget_attempt_duration_seconds_sum[3m]))
                / sum by (retrybudget_dependency) (rate(retrybudget_attempt_duration_seconds_count[3m])) > 0
                and retrybudget:failing:ratio
              or sum by (retrybudget_dependency) (rate(retrybudget_call_lost_time_seconds_total[3m]))
                / sum by (retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_outcome=~"failed|canceled"})
            ) and (
              sum by (retrybudget_dependency) (rate(retrybudget_attempts_total{
                retrybudget_status=~"DeadlineExceeded|Canceled|other", retrybudget_reason!="superseded"
              }[3m]))
              >= sum by (retrybudget_dependency) (
                retrybudget:calls:rate3m{retrybudget_outcome="failed", retrybudget_reason!="dependency_down"} * 0.5
                  or retrybudget:calls:rate3m{retrybudget_outcome="canceled"} * 0.9
              )
            )
          ))

      # These are a job's own calls that could be why it fails. Canceled calls count only if it is hanging, since a handler
      # that fails for any reason may cancel its other calls. But calls that end at once are not why it hangs.
      - record: retrybudget:harmful:rate3m
        expr: |
          sum by (job, retrybudget_dependency) (
            retrybudget:calls:rate3m{retrybudget_outcome="failed", retrybudget_optional=""}
              or (retrybudget:calls:rate3m{retrybudget_outcome="canceled", retrybudget_optional=""} and on (job) retrybudget:job_hanging:seconds)
          )
          unless retrybudget:serves
          unless (
            sum by (job, retrybudget_dependency) (rate(retrybudget_call_lost_time_seconds_total{retrybudget_optional=""}[3m]))
              / sum by (job, retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_outcome=~"failed|canceled", retrybudget_optional=""})
              < on (job) group_left () retrybudget:job_hanging:seconds * 0.1
          )

      # This is how many of the job's lost calls each dependency can explain. It counts at most one call for each request, so
      # a dependency that fails 10% of its calls explains at most 10% of the requests, however often it is asked.
      - record: retrybudget:explained:rate3m
        expr: |
          (
            retrybudget:harmful:rate3m / sum by (job, retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_optional=""}) > 0.05
          ) * on (job) group_left () sum by (job) (
            retrybudget:serves * on (retrybudget_dependency) group_left () sum by (retrybudget_dependency) (retrybudget:calls:rate3m)
          ) < retrybudget:harmful:rate3m
          or retrybudget:harmful:rate3m > 0.05 * sum by (job, retrybudget_dependency) (retrybudget:calls:rate3m{retrybudget_optional=""})

      # A job blames its dependencies if together they explain three quarters of its lost calls.
      - record: retrybudget:blames
        expr: |
          group by (job, retrybudget_dependency) (retrybudget:explained:rate3m >= on (job) group_left () 0.1 * retrybudget:job_lost:rate3m)
            and on (job) sum by (job) (retrybudget:explained:rate3m) >= 0.75 * retrybudget:job_lost:rate3m

      # A suspect is a dependency that fails, or that a suspect blames. The value is the share of its calls that are lost.
      - record: retrybudget:suspect:ratio
        expr: |
          retrybudget:failing:ratio
          or retrybudget:lost:rate3m / sum by (retrybudget_dependency) (retrybudget:calls:rate3m) and on (retrybudget_dependency) (
            retrybudget:blames and on (job) (retrybudget:serves and on (retrybudget_dependency) retrybudget:suspect:ratio)
          )

      # This is how many hops a dependency is above one that blames nobody. Services that only blame each other have no such
      # number, so they all page. If they had one before, it rises each time round their cycle until it reaches the limit.
      - record: retrybudget:hops_above_cause
        expr: |
          0 * group by (retrybudget_dependency) (retrybudget:blames)
            unless on (retrybudget_dependency) (retrybudget:serves and on (job) retrybudget:blames)
          or 1 + min by (retrybudget_dependency) (retrybudget:serves * on (job) group_left () min by (job) (
            retrybudget:blames * on (retrybudget_dependency) group_left () retrybudget:hops_above_cause
          )) < 8

      # These have been suspects for as long as a page takes to fire: nine runs, which span four minutes.
      - record: retrybudget:lasting
        expr: count_over_time(retrybudget:suspect:ratio[4m15s]) >= 9

      # The wait is longer than the window, so that one burst of failures cannot page anyone. For the same reason a
      # dependency that fails in bursts never pages, so a service whose failure lasts is spared only by one that lasts too.
      - alert: DependencyIsFailing
        for: 4m
        expr: |
          retrybudget:suspect:ratio unless (
            retrybudget:hops_above_cause > 0 unless (
              retrybudget:lasting unless on (retrybudget_dependency) (
                retrybudget:serves and on (job) (retrybudget:blames and on (retrybudget_dependency) retrybudget:lasting)
              )
            )
          )
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls to {{ $labels.retrybudget_dependency }} fail, after any retries. Its callers:
            {{ range $i, $caller := printf "group by (job) (retrybudget:calls:rate3m{retrybudget_dependency=%q})" $labels.retrybudget_dependency | query | sortByLabel "job" -}}
            {{ if $i }}, {{ end }}{{ $caller.Labels.job }}{{ end }}.
          runbook_url: &runbook docs/incidents.md#the-alerts

      - record: retrybudget:refused:rate3m
        expr: sum by (job) (rate(retrybudget_server_signals_total{retrybudget_signal="refused"}[3m])) > 0

      # A hung service stalls every server above it. So this alert leaves it to DependencyIsFailing if the job is a suspect,
      # or loses about as many calls to one. It stops doing so if five minutes pass and that alert has not fired.
      - alert: ServerIsRefusingRetries
        for: 4m
        expr: |
          retrybudget:refused:rate3m unless on (job) (
            (
              (retrybudget:serves and on (retrybudget_dependency) retrybudget:suspect:ratio)
              or sum by (job) (
                retrybudget:calls:rate3m{retrybudget_outcome=~"failed|canceled", retrybudget_optional=""}
                  and on (retrybudget_dependency) retrybudget:suspect:ratio
              ) >= 0.5 * retrybudget:refused:rate3m
            ) unless on (job) (
              retrybudget:refused:rate3m offset 5m unless on () ALERTS{alertname="DependencyIsFailing", alertstate="firing"}
            )
          )
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job }} is stalled: its requests outlive their callers."
          runbook_url: *runbook

      - alert: RetriesAreAddingLoad
        for: 15m
        expr: |
          sum by (retrybudget_dependency) (rate(retrybudget_attempts_total{retrybudget_kind=~"retry|hedge"}[5m]))
            / sum by (retrybudget_dependency) (rate(retrybudget_calls_total[5m])) > 0.2
        labels: {severity: ticket}
        annotations:
          summary: "Retries and hedges add {{ $value | humanizePercentage }} to the load on {{ $labels.retrybudget_dependency }}, and may be hiding a fault."
          runbook_url: *runbook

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
          runbook_url: *runbook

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
          runbook_url: *runbook

      # Each process counts each layer once, so this is no rate. It ends when the process restarts without the layer.
      - alert: SecondRetryLayer
        expr: sum by (job, retrybudget_dependency, retrybudget_layer) (retrybudget_second_layers_total) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has found the retry layer {{ $labels.retrybudget_layer }} on calls to {{ $labels.retrybudget_dependency }}."
          runbook_url: *runbook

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
          runbook_url: *runbook

      - alert: RetryPolicyIsStale
        for: 1m
        expr: sum by (job, retrybudget_dependency) (retrybudget_policy_stale) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has refused the latest policy file{{ with $labels.retrybudget_dependency }} for {{ . }}{{ end }}, and keeps the one before."
          runbook_url: *runbook

      - alert: RetriesAreLeftOff
        for: 1h
        expr: max by (job, retrybudget_dependency) (retrybudget_policy_retries_off) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has had retriesOff for {{ $labels.retrybudget_dependency }} for over an hour."
          runbook_url: *runbook
