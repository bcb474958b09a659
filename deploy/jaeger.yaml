# Jaeger v2 with traces in a temporary folder, behind the Collector. Loopback unless the variables say otherwise.
#
#     jaeger --config deploy/jaeger.yaml

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-127.0.0.1:14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: temporary

extensions:
  jaeger_storage:
    backends:
      temporary:
        # Not `memory`: in Jaeger 2.12, a search of that store for error=true finds nothing.
        badger:
          ephemeral: true
          ttl:
            spans: 72h
  jaeger_query:
    storage:
      traces: temporary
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
