"""Telemetry files to findings, and findings to the terminal, JSON and HTML. Needs neither torch nor the SDK."""
