"""Where telemetry goes: our own pipeline, or a caller's providers."""
