# Example Prometheus rules for `pktrace watch --metrics`. Name the file under rule_files, and set the rates to your traffic.
groups:
  - name: pktrace
    rules:
      # A series begins at 1 with its first finding, which increase() alone would miss.
      - alert: PktraceFinding
        expr: >-
          increase(pktrace_findings_total[10m]) > 0
          or (pktrace_findings_total unless last_over_time(pktrace_findings_total[1h] offset 10m))
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has a new finding: {{ $labels.cause }}. The watch's log explains it."

      - alert: PktraceConnectionsFail
        expr: rate(pktrace_connection_failures_total[5m]) > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Connections in {{ $labels.netns }} on {{ $labels.instance }} keep failing: {{ $labels.cause }}."

      # A firewall and closed ports drop strangers' packets all day.
      - alert: PktracePacketsAreDropped
        expr: sum without (device) (rate(pktrace_drops_total{cause!~"firewall.*|no-socket"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.netns }} on {{ $labels.instance }} keeps dropping packets: {{ $labels.cause }}."

      - alert: PktraceDeviceLosesPackets
        expr: rate(pktrace_device_drops_total[5m]) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.counter }} of {{ $labels.device }} on {{ $labels.instance }} keeps rising."

      - alert: PktraceIsImpaired
        expr: >-
          increase(pktrace_unclassified_drops_total[15m]) > 0
          or increase(pktrace_unclassified_connection_failures_total[15m]) > 0
          or increase(pktrace_failed_traces_total[15m]) > 0
        labels:
          severity: info
        annotations:
          summary: "The watch on {{ $labels.instance }} could not explain all that it counted. See its log."
