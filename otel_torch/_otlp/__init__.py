"""The one OTLP client, for the job's exporter, `send` and `doctor`."""
