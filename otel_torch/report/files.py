"""Finds OTLP JSON Lines files and streams their requests, in bounded time and memory per line."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

MAX_LINE_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_FOLDER_DEPTH = 3
# Past these, a file is taken not to be telemetry, and the rest of it is not read.
_MAX_SKIPPED_BYTES = 4 * MAX_LINE_BYTES
_MAX_BAD_LINES_IN_A_ROW = 1000

_SIGNAL_KEYS = ("resourceSpans", "resourceMetrics", "resourceLogs")
_OTLP_START = re.compile(rb'\s*\[?\s*\{\s*"resource_?(spans|metrics)"', re.IGNORECASE)
_SEGMENT = re.compile(r"(.*?)(?:\.(\d+))?\.jsonl(?:\.gz)?", re.DOTALL)
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_DAMAGE = (OSError, EOFError, zlib.error)

HOW_TO_RECORD = "Record a run with `otel-torch run -- COMMAND`, or with OTEL_TORCH_ENABLED=1 and OTEL_TORCH_DIR set."


class InputError(Exception):
    """There is nothing to read. The message says what to do about it."""


@dataclass(frozen=True)
class Request:
    """One OTLP export request, and where it came from."""

    body: dict[str, Any]
    path: Path
    line: int


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The telemetry files at or under `paths`, each once, with rotated segments in order."""
    found: dict[str, Path] = {}
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give the folder that OTEL_TORCH_DIR named.")
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise InputError(f"{path} cannot be read: permission denied.")
        files = list(telemetry_under(path)) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no telemetry files (OTLP JSON Lines, such as *.jsonl). {HOW_TO_RECORD}")
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    # `gzip -k` leaves the same data twice.
    kept = [file for real, file in found.items() if not (real.endswith(".gz") and real[:-3] in found)]
    return sorted(kept, key=_reading_order)


def telemetry_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        depth = len(Path(parent).relative_to(folder).parts)
        folders[:] = [f for f in folders if depth < MAX_FOLDER_DEPTH and f[0] != "." and f != "flight_recorder"]
        for name in names:
            path = Path(parent, name)
            # The Collector's file exporter takes any name. Deeper down, a data set's files are left unopened.
            worth_opening = name[0] != "." and (depth == 0 or "json" in name)
            if worth_opening and path.is_file() and (_SEGMENT.fullmatch(name) or _starts_like_otlp(path)):
                yield path


def total_bytes(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.is_file())


def read_requests(
    files: Sequence[Path], warn: Callable[[str], None], advance: Callable[[int], None]
) -> Iterator[Request]:
    """Every readable request. `warn` hears what was left out, and `advance` how many more bytes were read."""
    segments = {_reading_order(path) for path in files}
    for path in files:
        stem, segment = _reading_order(path)
        if segment > 1 and (stem, 0) in segments and (stem, segment - 1) not in segments:
            warn(f"{path}: the segments just before it are gone. Raise OTEL_TORCH_FILE_LIMIT to keep a whole run.")
        problems = _BadLines(path)
        try:
            yield from _read_file(path, problems, advance)
        except EOFError:
            problems.stop("the gzip data ends early, so the file is incomplete or still being written")
        except _DAMAGE as error:
            problems.stop(f"cannot be read to its end ({getattr(error, 'strerror', None) or error})")
        for message in problems.messages():
            warn(message)


class _BadLines:
    """One file's problems, summed up so that a million bad lines give one warning."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._skipped: dict[str, list[int]] = {}
        self._stopped: list[str] = []
        self.in_a_row = 0

    def skip(self, line: int, why: str) -> None:
        self._skipped.setdefault(why, [line, 0])[1] += 1
        self.in_a_row += 1

    def stop(self, why: str) -> None:
        self._stopped.append(f"{self._path}: {why}.")

    def messages(self) -> list[str]:
        return [
            f"{self._path}: line {first} {why}; skipped{f', with {count - 1:,} more like it' if count > 1 else ''}."
            for why, (first, count) in self._skipped.items()
        ] + self._stopped


def _read_file(path: Path, problems: _BadLines, advance: Callable[[int], None]) -> Iterator[Request]:
    with _opened(path) as (stream, raw):
        number = position = 0
        while line := stream.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
                problems.skip(number, f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
                if not _skip_rest_of_line(stream):
                    problems.stop(f"line {number} runs on and on, so the rest of the file was not read")
                    return
                continue
            # Files joined with `cat` have a byte order mark in the middle too.
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if text in (b"{", b"[") and line.endswith(b"\n"):
                problems.stop(f"line {number} starts indented JSON; convert it to one request a line with `jq -c`")
                return
            for body in _parse(text, finished=line.endswith(b"\n")):
                if isinstance(body, str):
                    problems.skip(number, body)
                else:
                    problems.in_a_row = 0
                    yield Request(body, path, number)
            if problems.in_a_row >= _MAX_BAD_LINES_IN_A_ROW:
                problems.stop(f"nothing readable for {problems.in_a_row:,} lines, so the rest was not read")
                return
            if raw.seekable():
                advance(raw.tell() - position)
                position = raw.tell()


def _parse(line: bytes, finished: bool) -> Iterator[dict[str, Any] | str]:
    """The requests on a line, and then what is wrong with the rest. Joining files can put several on one line."""
    if _nested_too_deep(line):
        yield f"is nested deeper than the limit of {MAX_NESTING} levels"
        return
    text, position = line.decode("utf-8", "replace"), 0
    while start := _NOT_SPACE.search(text, position):
        try:
            body, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            cut_off = not finished and start[0] == "{"
            yield "is cut off (the process was killed, or is still writing)" if cut_off else "is not valid JSON"
            return
        if not isinstance(body, dict) or (body and not any(key in body for key in _SIGNAL_KEYS)):
            yield "is not an OTLP request (it has no resourceSpans or resourceMetrics)"
            return
        if not body:  # What an exporter writes for an empty batch.
            return
        yield body


def _nested_too_deep(text: bytes) -> bool:
    # The parser's own limit differs between Python versions. This uses only bytes methods, so it costs little.
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = text.translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    if b"[" * (MAX_NESTING + 1) in brackets:
        return True
    for _ in range(MAX_NESTING):
        outer = brackets.replace(b"[]", b"")
        if len(outer) == len(brackets):
            return False
        brackets = outer
    return b"[]" in brackets


def _skip_rest_of_line(stream: IO[bytes]) -> bool:
    for _ in range(_MAX_SKIPPED_BYTES >> 20):
        piece = stream.readline(2**20)
        if not piece or piece.endswith(b"\n"):
            return True
    return False


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file's UTF-8 bytes, whatever it is wrapped in, and the file itself."""
    with open(path, "rb") as raw:
        magic = raw.peek(4)[:4]
        if magic == b"\x28\xb5\x2f\xfd":
            raise OSError("it is compressed with zstd: unpack it with `zstd -d`")
        if magic[:2] == b"\x1f\x8b":
            yield cast("IO[bytes]", gzip.GzipFile(fileobj=raw)), raw
        elif magic[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            yield io.BufferedReader(_FromUtf16(raw)), raw
        else:
            yield raw, raw


class _FromUtf16(io.RawIOBase):
    """Windows PowerShell's `>` writes UTF-16."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._text = codecs.getreader("utf-16")(raw, "replace")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(chars=len(buffer) // 4, size=len(buffer)).encode()
        buffer[: len(data)] = data
        return len(data)


def _starts_like_otlp(path: Path) -> bool:
    try:
        with _opened(path) as (stream, _):
            return _OTLP_START.match(stream.read(256).removeprefix(codecs.BOM_UTF8)) is not None
    except _DAMAGE:
        return "json" in path.name  # Reading it will say what is wrong.


def _reading_order(path: Path) -> tuple[str, int]:
    segment = _SEGMENT.fullmatch(str(path))
    return (segment[1], int(segment[2] or 0)) if segment else (str(path), 0)
