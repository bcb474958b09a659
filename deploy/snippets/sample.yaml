# Keeps a tenth of the routine steps, and everything that explains trouble. A step is kept on all ranks of its trace
# or on none. A step that is kept for its own sake still loses its collectives and input waits nine times in ten.
#
#     otelcol-contrib --config collector-config.yaml --config deploy/snippets/sample.yaml

processors:
  transform/priority:
    error_mode: ignore
    trace_statements:
      - set(span.attributes["sampling.priority"], 1)
        where span.attributes["pytorch.compile.id"] != nil
        or span.attributes["pytorch.wait_counter.name"] != nil
        or IsMatch(span.name, "^(stall|recovered|exit|child exit|thread failed|profile|finding|checkpoint .*)$")
        or IsMatch(span.attributes["pytorch.step.kept_because"], "startup|slow|compile")
  probabilistic_sampler:
    sampling_percentage: 10
service:
  pipelines:
    traces:
      processors: [memory_limiter, transform/priority, probabilistic_sampler]
