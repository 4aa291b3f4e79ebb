# For `promtool test rules`.
rule_files: [../../docs/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a single finding alerts for ten minutes, be it the first of its cause or a later one
    interval: 1m
    input_series:
      - {series: 'pktrace_findings_total{instance="a",cause="reset"}', values: "_x20 1x40 2x40"}
    alert_rule_test:
      - {eval_time: 19m, alertname: PktraceFinding}
      - eval_time: 21m
        alertname: PktraceFinding
        exp_alerts: &finding
          - exp_labels: {instance: a, cause: reset, severity: info}
            exp_annotations: {summary: "a has a new finding: reset. The watch's log explains it."}
      - {eval_time: 35m, alertname: PktraceFinding}
      - {eval_time: 63m, alertname: PktraceFinding, exp_alerts: *finding}
      - {eval_time: 80m, alertname: PktraceFinding}

  - name: an old finding does not alert again after a gap in the scrapes
    interval: 1m
    input_series:
      - {series: 'pktrace_findings_total{instance="a",cause="reset"}', values: "1x20 _x20 1x20"}
    alert_rule_test:
      - {eval_time: 43m, alertname: PktraceFinding}

  - name: failures alert only while they go on
    interval: 1m
    input_series:
      - {series: 'pktrace_connection_failures_total{instance="a",cause="refused",netns="web"}', values: "0+30x20 600x20"}
      - {series: 'pktrace_connection_failures_total{instance="a",cause="reset",netns="web"}', values: "0+1x40"}
    alert_rule_test:
      - eval_time: 15m
        alertname: PktraceConnectionsFail
        exp_alerts:
          - exp_labels: {instance: a, cause: refused, netns: web, severity: warning}
            exp_annotations: {summary: "Connections in web on a keep failing: refused."}
      - {eval_time: 30m, alertname: PktraceConnectionsFail}

  - name: drops are summed over devices, and a firewall's do not alert
    interval: 1m
    input_series:
      - {series: 'pktrace_drops_total{instance="a",cause="qdisc",netns="host",device="eth0"}', values: "0+40x20"}
      - {series: 'pktrace_drops_total{instance="a",cause="qdisc",netns="host",device="eth1"}', values: "0+40x20"}
      - {series: 'pktrace_drops_total{instance="a",cause="firewall-rule",netns="host",device="eth0"}', values: "0+900x20"}
      - {series: 'pktrace_device_drops_total{instance="a",counter="rx_errors",netns="host",device="eth0"}', values: "0+90x20"}
    alert_rule_test:
      - eval_time: 18m
        alertname: PktracePacketsAreDropped
        exp_alerts:
          - exp_labels: {instance: a, cause: qdisc, netns: host, severity: warning}
            exp_annotations: {summary: "host on a keeps dropping packets: qdisc."}
      - eval_time: 18m
        alertname: PktraceDeviceLosesPackets
        exp_alerts:
          - exp_labels: {instance: a, counter: rx_errors, netns: host, device: eth0, severity: warning}
            exp_annotations: {summary: "rx_errors of eth0 on a keeps rising."}

  - name: a watch that is impaired in two ways alerts once
    interval: 1m
    input_series:
      - {series: 'pktrace_unclassified_drops_total{instance="a"}', values: "0x10 5x10"}
      - {series: 'pktrace_unclassified_connection_failures_total{instance="a"}', values: "0x20"}
      - {series: 'pktrace_failed_traces_total{instance="a"}', values: "0x10 1x10"}
    alert_rule_test:
      - {eval_time: 9m, alertname: PktraceIsImpaired}
      - eval_time: 15m
        alertname: PktraceIsImpaired
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations: {summary: "The watch on a could not explain all that it counted. See its log."}
