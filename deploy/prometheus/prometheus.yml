# A whole configuration for one machine. For a Prometheus that you already run, take the job and the rule files.
global:
  scrape_interval: 30s # The rules need a scrape at least once a minute.
  evaluation_interval: 30s

rule_files:
  - rules/recording.yml
  - rules/alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gpuwatchd
    # One target for each host. Other machines need `listen = ":20835"` in gpuwatchd's configuration.
    static_configs:
      - targets: ["127.0.0.1:20835"]
    metric_relabel_configs:
      # Drops the timings and error ratios of the correctness cases: most of the series, and no rule reads them.
      - source_labels: [__name__, case]
        regex: '.*;|.*;.*throughput-.*|gpuwatchd_(probe_bytes_per_second|baseline_.*|comparison_.*);.*'
        action: keep
