# Drops the phases of each compile, and keeps the compile.
#
#     otelcol-contrib --config collector-config.yaml --config deploy/snippets/filter.yaml

processors:
  filter/phases:
    error_mode: ignore
    trace_conditions:
      - span.attributes["pytorch.compile.phase"] != nil
service:
  pipelines:
    traces:
      processors: [memory_limiter, filter/phases]
