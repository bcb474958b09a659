"""The declaration of all telemetry, and the table of probes. Plain data that needs neither torch nor the SDK."""
