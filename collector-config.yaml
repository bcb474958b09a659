# OpenTelemetry Collector (contrib 0.165) for otel_torch: OTLP in, traces to Jaeger, metrics for Prometheus.
#
#     otelcol-contrib --config collector-config.yaml
#
# Every address is on loopback unless its variable says otherwise. docs/collector.md shows how to
# filter, sample and redact. For more than a few hundred ranks, use collector-fleet.yaml.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_GRPC_ADDRESS:-127.0.0.1:4317}
      http:
        endpoint: ${env:OTLP_HTTP_ADDRESS:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:MEMORY_LIMIT_MIB:-1024}

  # Prometheus sees only a point's own attributes as labels. Copying the whole resource would add
  # the process id and more to every series.
  transform/job_labels:
    error_mode: ignore
    metric_statements:
      - set(datapoint.attributes["pytorch.job.id"], resource.attributes["pytorch.job.id"])
        where resource.attributes["pytorch.job.id"] != nil
      - set(datapoint.attributes["pytorch.rank"], resource.attributes["pytorch.rank"])
        where resource.attributes["pytorch.rank"] != nil
      - set(datapoint.attributes["pytorch.job.attempt"], resource.attributes["pytorch.job.attempt"])
        where resource.attributes["pytorch.job.attempt"] != nil

exporters:
  otlp_http/jaeger:
    # Not 4318, which the Collector itself has on this host. deploy/jaeger.yaml listens here.
    endpoint: ${env:JAEGER_ENDPOINT:-http://127.0.0.1:14318}
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      max_elapsed_time: 5m
    sending_queue:
      enabled: true
      sizer: items
      queue_size: 200000
      batch:
        flush_timeout: 500ms
        min_size: 1024
        max_size: 4096

  prometheus:
    endpoint: ${env:PROMETHEUS_ADDRESS:-127.0.0.1:8889}
    metric_expiration: 5m

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, transform/job_labels]
      exporters: [prometheus]
