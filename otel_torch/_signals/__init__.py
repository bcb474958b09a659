"""What the probes write to and the exporters read from: spans, metrics, steps and activity."""
