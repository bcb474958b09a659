"""The wording of the report, for programs that build on it."""

from otel_torch._base.wording import counted, duration, first_line, plain, ranks, sentence

__all__ = ["counted", "duration", "first_line", "plain", "ranks", "sentence"]
