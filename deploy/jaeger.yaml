# Jaeger v2 with traces in memory, behind the Collector. Loopback unless the variables say otherwise.
#
#     jaeger --config deploy/jaeger.yaml

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-127.0.0.1:14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: ${env:JAEGER_UI_ADDRESS:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_GRPC_ADDRESS:-127.0.0.1:16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
