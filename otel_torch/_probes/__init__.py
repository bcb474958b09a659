"""One module per source of telemetry. A probe imports no other probe."""
