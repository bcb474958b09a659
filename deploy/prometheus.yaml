global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: otel-collector
    # Keeps `job` and `instance` as the training process's, not the Collector's.
    honor_labels: true
    static_configs:
      # Without Docker, use 127.0.0.1:8889.
      - targets: ["collector:8889"]
