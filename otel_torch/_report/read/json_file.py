"""Reads the requests in one OTLP JSON file, in time and memory that are bounded by the file's size."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import msgspec

from otel_torch._report.read.errors import Loss

Body = dict[str, msgspec.Raw]  # A request, whose values are not decoded yet.

MAX_LINE_BYTES = 32 * 2**20
MAX_NESTING = 64
# In one line or one indented request. Python needs up to 200 bytes for a value that takes 3 in the file.
MAX_VALUES = 2_000_000
# Telemetry packs to between a tenth and a fiftieth, and a packed line takes well over 10 bytes.
MAX_EXPANSION, FREE_BYTES = 200, 16 * 2**20
VALUES_PER_BYTE = 20
BYTES_PER_ENTRY, FREE_ENTRIES = 10, 100_000
# Past these, a file is taken not to be telemetry, and the rest of it is not read.
_MAX_SKIPPED_BYTES = 4 * MAX_LINE_BYTES
_MAX_BAD_LINES_IN_A_ROW = 1000

DAMAGE = (OSError, EOFError, zlib.error)

_SIGNAL_KEYS = ("resourceSpans", "resourceMetrics", "resourceLogs")
_OPENS_INDENTED = re.compile(r'\s*(\[|(\[\s*)?\{(\s*"(result|resource\w+)"\s*:[\s\[{]*)?)\s*')
_DECODER = msgspec.json.Decoder(Body | list[Body])  # `jq -s` makes a list of requests.
_WRAPPED = msgspec.json.Decoder(Body)
_OF_JAEGERS_PAGE = (
    "is in Jaeger's own format, as its page downloads it. Fetch the job as OTLP from Jaeger's /api/v3/traces instead, "
    "as docs/collector.md shows"
)
_NOT_OTLP = "is not an OTLP request (it has no resourceSpans or resourceMetrics)"
# An escaped backslash, a pair of surrogates, or a lone one. msgspec refuses that, and Python writes it.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b'[]{}"'))
TOO_LONG = f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
_TOO_WIDE = f"holds more than the limit of {MAX_VALUES:,} values"
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


class Unreadable(Exception):
    def __init__(self, why: str, lines_in: int = 0) -> None:
        self.why, self.lines_in = why, lines_in


class _GiveUp(Exception):
    """The rest of the file is beyond a limit."""


@contextmanager
def opened(path: Path) -> Iterator[tuple[TextIO, IO[bytes]]]:
    """The file's text, and the file itself."""
    with open(path, "rb") as raw:
        if raw.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
            raise OSError("it is compressed with zstd: unpack it with `zstd -d`")
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        # Windows PowerShell's `>` writes UTF-16.
        is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8-sig", "replace") as text:
            yield text, raw


class JsonFile:
    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        self.line = 0
        self._path = path
        self._advance = advance
        self._position = self._unpacked = self._values = self._entries = self._bad_in_a_row = 0
        self._has_requests = self._was_read = False
        # Summed up, so that a million bad lines give one warning: each cause's first line, and its count.
        self._skipped: dict[str, list[int]] = {}
        self._stopped: str | None = None

    def requests(self) -> Iterator[tuple[Body, int]]:
        """Each request, and the line where it begins."""
        try:
            with opened(self._path) as (self._text, self._raw):
                yield from self._read()
            self._was_read = True
        except FileNotFoundError:  # Its job has removed it since it was listed.
            return
        except _GiveUp as limit:
            self._stopped = Loss(f"{self._path}: {limit}, so the rest of the file was not read.")
        except EOFError:
            self._stopped = Loss(
                f"{self._path}: the gzip data ends early, so the file is incomplete or still being written."
            )
        except DAMAGE as error:
            why = getattr(error, "strerror", None) or error
            self._stopped = Loss(f"{self._path}: cannot be read to its end ({why}).")

    def problems(self) -> Iterator[str]:
        for why, (first, count) in self._skipped.items():
            others = f", with {count - 1:,} more like it" if count > 1 else ""
            message = f"{self._path}: line {first} {why}; skipped{others}."
            yield Loss(message) if why in (TOO_LONG, _TOO_WIDE, _TOO_DEEP) else message
        if self._stopped:
            yield self._stopped

    @property
    def is_blank(self) -> bool:
        """Whether it was read to its end, and held neither a request nor anything else."""
        return self._was_read and not (self._has_requests or self._skipped or self._stopped)

    def _read(self) -> Iterator[tuple[Body, int]]:
        while True:
            self.line = first = self.line + 1
            if not (text := self._text.readline(MAX_LINE_BYTES + 1)):
                return
            if len(text) > MAX_LINE_BYTES and not text.endswith("\n"):
                self._skip(first, TOO_LONG)
                self._charge(len(text) + self._pass_rest_of_line())
                continue
            if len(text) < 100 and _OPENS_INDENTED.fullmatch(text.removeprefix("\ufeff")):
                text = self._indented(text)
            # Counting is slow, and a short line of a file that is not packed can pass no limit on values.
            must_count = len(text) > MAX_VALUES or self._text.buffer is not self._raw
            values = sum(map(text.count, "{[,")) if must_count else 0
            self._charge(len(text), min(values, MAX_VALUES))
            for body in self._decode(text, first) if values <= MAX_VALUES else self._skip(first, _TOO_WIDE):
                self._charge()
                if body:  # An exporter writes {} for an empty batch.
                    self._bad_in_a_row, self._has_requests = 0, True
                    yield body, first
            if self._bad_in_a_row >= _MAX_BAD_LINES_IN_A_ROW:
                # With no request before, it is some other file, such as a log of the loss.
                message = f"{self._path}: nothing readable for {self._bad_in_a_row:,} lines, so the rest was not read."
                self._stopped = Loss(message) if self._has_requests else message
                return

    def _indented(self, opening: str) -> str:
        """The lines from this one to a closing bracket at the margin, or else to the end of the file."""
        first, previous, whole = self.line, opening, io.StringIO()
        size = whole.write(opening)
        while text := self._text.readline(MAX_LINE_BYTES + 1 - size):
            self.line += 1
            size += whole.write(text)
            if size > MAX_LINE_BYTES or self.line - first > MAX_VALUES:
                limits = f"{MAX_LINE_BYTES >> 20} MiB and {MAX_VALUES:,} lines"
                raise _GiveUp(f"the indented JSON from line {first} is beyond the limits of {limits} (try `jq -c`)")
            if text in ("}\n", "]\n") and previous[0] in " \t":
                break
            previous = text
        return whole.getvalue()

    def _pass_rest_of_line(self) -> int:
        passed = 0
        while passed < _MAX_SKIPPED_BYTES:
            piece = self._text.readline(2**20)
            passed += len(piece)
            if not piece or piece.endswith("\n"):
                return passed
        raise _GiveUp(f"line {self.line} runs on and on")

    def _charge(self, characters: int = 0, values: int = 0) -> None:
        """Counts one more line or request against what the bytes read so far allow."""
        self._unpacked += characters
        self._values += values
        self._entries += 1
        if not self._raw.seekable():  # A pipe has no size to hold it to.
            return
        position = self._raw.tell()
        if position != self._position:
            self._advance(position - self._position)
            self._position = position
        if self._unpacked > FREE_BYTES + MAX_EXPANSION * position:
            raise _GiveUp(f"by line {self.line} it unpacks to more than the limit of {MAX_EXPANSION} times its size")
        if self._values > MAX_VALUES + VALUES_PER_BYTE * position:
            raise _GiveUp(f"by line {self.line} it unpacks to more than the limit of {VALUES_PER_BYTE} values a byte")
        if self._entries > FREE_ENTRIES + position // BYTES_PER_ENTRY:
            raise _GiveUp(f"by line {self.line} it is past the limit of {FREE_ENTRIES:,} blank or nearly empty lines")

    def _decode(self, text: str, line: int) -> list[Body]:
        try:
            # Joining files can put a byte order mark in the middle.
            return decode(text.replace("\ufeff", "").encode())
        except Unreadable as problem:
            return self._skip(line + problem.lines_in, problem.why)

    def _skip(self, line: int, why: str) -> list[Body]:
        self._skipped.setdefault(why, [line, 0])[1] += 1
        self._bad_in_a_row += 1
        return []


def decode(data: bytes) -> list[Body]:
    """The requests on one line, or in one piece of indented JSON. Joining files can put several there."""
    if b"\\" in data and b"\\ud" in data:  # Most lines have no escape, and one byte is far quicker to look for.
        data = _ESCAPE.sub(lambda match: b"\\" * bool(match[1]) + match[0], data)
    if _is_nested_too_deep(data):
        raise Unreadable(_TOO_DEEP)
    try:
        values = _DECODER.decode_lines(data)
        bodies = [body for value in values for body in (value if isinstance(value, list) else [value])]
        bodies = [_WRAPPED.decode(body["result"]) if "result" in body else body for body in bodies]  # By Jaeger's API.
    except msgspec.ValidationError:
        raise Unreadable(_NOT_OTLP) from None
    except msgspec.DecodeError as error:
        position = re.search(r"\(byte (\d+)\)", str(error))  # It gives none where the data ends too soon.
        if position and (data.endswith(b"\n") or not data.startswith(b"{")):
            raise Unreadable("is not valid JSON", data.count(b"\n", 0, int(position[1]) - 1)) from None
        raise Unreadable("is cut off (the process was killed, or is still writing)") from None
    if any(body and body.keys().isdisjoint(_SIGNAL_KEYS) for body in bodies):
        raise Unreadable(_OF_JAEGERS_PAGE if b'"traceID"' in data else _NOT_OTLP)
    return bodies


def _is_nested_too_deep(data: bytes) -> bool:
    """msgspec's own limit is Python's recursion limit. Each round here takes off the innermost level."""
    brackets = _brackets_outside_strings(data)
    for _ in range(MAX_NESTING):
        if b"[]" not in brackets:
            return b"[" * (MAX_NESTING + 1) in brackets
        brackets = brackets.replace(b"[]", b"")
    return b"[" in brackets


def _brackets_outside_strings(data: bytes) -> bytes:
    """Braces count as brackets."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(*_AS_BRACKETS)
    brackets = marks.translate(None, b'"')
    if len(brackets) + 2 * marks.count(b'""') == len(marks):  # No string holds a bracket.
        return brackets
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])
