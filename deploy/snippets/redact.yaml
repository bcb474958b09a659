# Removes source text, guard values, the names of variables and threads, the reasons of leases and exception
# messages. The sentences of stalls and findings go too, since they can quote those.
#
#     otelcol-contrib --config collector-config.yaml --config deploy/snippets/redact.yaml

processors:
  transform/redact:
    error_mode: ignore
    trace_statements:
      - delete_matching_keys(span.attributes, "^pytorch\\.(compile\\.(recompile|restart)_reasons?|graph_break\\.reason)$")
      - delete_matching_keys(span.attributes, "^(code\\.stacktrace|exception\\.message|pytorch\\.(stall\\.summary|memory\\.hoard))$")
      - delete_matching_keys(span.attributes, "^pytorch\\.(lease\\.reason|exit\\.thread)$")
      - delete_matching_keys(span.attributes, "^pytorch\\.finding\\.(summary|advice|evidence|fix)$")
      - set(span.status.message, "")
service:
  pipelines:
    traces:
      processors: [memory_limiter, transform/redact]
