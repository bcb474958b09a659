"""A job in time, as both the HTML page and the trace for Perfetto show it."""
