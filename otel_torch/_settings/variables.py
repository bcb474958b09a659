"""The variables that the plugin reads. `make docs` writes docs/configuration.md from them."""

# Each with its default, and its meaning. A test holds that `config.load` has the same defaults.
OWN = {
    "OTEL_TORCH_ENABLED": (
        "off",
        "`1`, `true`, `yes` or `on` switches the plugin on when torch is imported. Otherwise none of it is imported",
    ),
    "OTEL_TORCH_DIR": (
        "unset",
        "Write [files](files.md) here. Nothing then goes to the network, unless an endpoint is set too",
    ),
    "OTEL_TORCH_FILE_LIMIT": ("`256MB`", "The most that one process keeps of its spans there, and of its metrics"),
    "OTEL_TORCH_OTLP_CLIENT": (
        "`own`",
        "`sdk` sends with the SDK's OTLP exporter, for its credential providers. That needs `otel-torch[otlp]`, pins "
        "the SDK's version, draws from the job's `random` when it retries, and ignores the notes below",
    ),
    "OTEL_TORCH_DETAIL": (
        "`normal`",
        "`basic` records metrics, and the spans of findings, compiles, stalls, checkpoints, profiles and exits. "
        "`normal` adds phases, graph breaks, slow waits, startup and some steps. `full` keeps every step",
    ),
    "OTEL_TORCH_DISABLED_PROBES": (
        "none",
        "A comma list of [probes](#probes) to switch off. They then give the watchdog no progress and no leases",
    ),
    "OTEL_TORCH_REDACT": (
        "off",
        "Leave out [your text](telemetry.md#your-text), such as source lines, guards and messages. File and function "
        "names stay. A value that is not understood counts as on",
    ),
    "OTEL_TORCH_PACKAGES": (
        "unset",
        "A comma list of installed packages, as you import them, whose lines count as [yours](slow.md#which-line)",
    ),
    "OTEL_TORCH_JOB_ID": ("[from the launcher](clusters.md#the-job-id)", "Joins the processes of one job"),
    "OTEL_TORCH_STEP_INTERVAL": ("`100`", "Keep every Nth step as a trace"),
    "OTEL_TORCH_SLOW_WAIT": ("`1s`", "A longer wait in one of torch's wait counters also becomes a span"),
    "OTEL_TORCH_STALL_TIMEOUT": (
        "`120s`",
        "The time without progress before a [verdict](stuck.md). An open collective gets at most half of its group's "
        "timeout, so that the verdict comes before torch's own error",
    ),
    "OTEL_TORCH_COMPILE_LEASE": ("`30m`", "The time that one compile may take before it counts as stuck"),
    "OTEL_TORCH_STALL_ACTION": ("`report`", "`abort` also [ends a stuck job](stuck.md#ending-a-stuck-job)"),
    "OTEL_TORCH_BUSY_TIMEOUTS": (
        "`10`",
        "After this many stall timeouts, a rank that works or polls without making progress counts as stuck",
    ),
    "OTEL_TORCH_DEVICE": ("off", "Also [watch the GPU](gpu.md)"),
    "OTEL_TORCH_DEBUG": ("off", "Print what each probe attaches to, and the traceback of each fault in the plugin"),
    "OTEL_TORCH_REQUIRE_NATIVE": ("unset", "When installing: fail if the C library does not compile"),
}

# OpenTelemetry's, with what is particular to the plugin's own pipeline.
STANDARD = {
    ("OTEL_EXPORTER_OTLP_ENDPOINT",): (
        "The default is `http://localhost:4318`. `host:port` and a URL that ends in `/v1/traces` work too. With no "
        "scheme it is plain HTTP, but HTTPS on port 443, or if headers or a password would go to another machine. "
        "The default, and a loopback address with no scheme, use no proxy. Only a 307 or 308 within the same server "
        "is followed, so that your headers go nowhere else"
    ),
    ("OTEL_EXPORTER_OTLP_INSECURE",): "`true` chooses plain HTTP for an endpoint with no scheme",
    ("OTEL_EXPORTER_OTLP_PROTOCOL",): (
        "`http/protobuf` (the default) or `grpc`. Prefer HTTP in a job that forks, or that closes all its descriptors"
    ),
    ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_COMPRESSION"): (
        "As in the SDK. Header values are never logged, and `.netrc` is not read"
    ),
    ("OTEL_EXPORTER_OTLP_CERTIFICATE", "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "OTEL_EXPORTER_OTLP_CLIENT_KEY"): (
        "As in the SDK. Without the first, `REQUESTS_CA_BUNDLE` or the system's certificates are trusted"
    ),
    ("OTEL_EXPORTER_OTLP_TIMEOUT",): (
        "For one export with its retries, at most 300 s. A bare number above 300 is taken as milliseconds. The replies "
        "429, 502, 503 and 504 are retried, after any `Retry-After`"
    ),
    ("OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"): (
        "A comma list of `otlp` (the default), `console`, `none`, or exporters that are installed under the SDK's "
        "entry points, such as `zipkin_json`. Files are written regardless"
    ),
    ("OTEL_METRIC_EXPORT_INTERVAL", "OTEL_BSP_SCHEDULE_DELAY"): "In milliseconds. The defaults are 10000 and 1000",
    ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",): (
        "`cumulative` (the default), or `delta` or `lowmemory` for delta histograms and counters, in files too"
    ),
    ("OTEL_SERVICE_NAME", "OTEL_RESOURCE_ATTRIBUTES"): "The service's name defaults to the script's",
    ("OTEL_TRACES_SAMPLER", "OTEL_SDK_DISABLED"): "As in the SDK",
    ("OTEL_CONFIG_FILE",): "Not used, with one warning. Under `opentelemetry-instrument` it applies to the agent",
    ("TRACEPARENT", "TRACESTATE"): "The parent of startup and of compiles. Steps and stalls link to it",
}
