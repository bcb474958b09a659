# For a Collector that runs collector-fleet.yaml. A scrape of thousands of ranks takes seconds.
global:
  scrape_interval: 30s
  scrape_timeout: 30s
  evaluation_interval: 1m

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: otel-collector
    # Keeps `job` and `instance` as the training process's, not the Collector's.
    honor_labels: true
    static_configs:
      - targets: ["127.0.0.1:8889"]
