# Example alert rules. They expect a scrape job named hookrelay; docs/operations.md shows one.
# Counters are per node, so they use sum. Gauges report shared state, so they use max.
groups:
  - name: hookrelay
    rules:
      - alert: HookrelayDown
        expr: up{job="hookrelay"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not responding; incoming events may be lost"

      - alert: HookrelayStoreUnavailable
        expr: hookrelay_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot access its store and responds with 503"

      - alert: HookrelayBreakerOpen
        expr: max by (sink) (hookrelay_breaker_open) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The circuit breaker of sink {{ $labels.sink }} is open; deliveries are queued"

      - alert: HookrelayBacklogOld
        expr: max by (sink) (hookrelay_backlog_age_seconds) > 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A delivery to {{ $labels.sink }} has been pending for {{ $value | humanizeDuration }}"

      - alert: HookrelayDeadDeliveries
        expr: max(hookrelay_signals_open{code="delivery-dead"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Dead deliveries need to be replayed or acknowledged"

      - alert: HookrelayMostRequestsRefused
        expr: |
          sum by (source) (rate(hookrelay_intake_total{result!~"accepted|duplicate"}[15m]))
            / sum by (source) (rate(hookrelay_intake_total[15m])) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Source {{ $labels.source }} rejects over 50% of requests; see `hookrelay rejected`"

      - alert: HookrelaySlowCommits
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(hookrelay_commit_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "p99 commit latency on {{ $labels.instance }} exceeds 0.5 s and delays intake"

      - alert: HookrelayUpkeepFailing
        expr: |
          max by (code) (hookrelay_signals_open{
            code=~"disk-low|retention-failed|config-rejected|(alert-)?sink-missing|secrets-unavailable|store-damaged"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The signal {{ $labels.code }} is open; see `hookrelay signals`"

      - alert: HookrelayAlertsFailing
        expr: sum(increase(hookrelay_alerts_total{result="failed"}[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "hookrelay failed to deliver an alert to a sink"
