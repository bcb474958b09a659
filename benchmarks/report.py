"""What `otel-torch report` costs beside a bare `json.loads`, and how it scales with its input and with the ranks.

python benchmarks/report.py [--rounds 7] [--spans 1000000] [--ranks 512] [--no-browser]
python benchmarks/report.py --files DIR    # only the ratio, on the plain files of a job of yours
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "cli"))

from synthetic import Writer, data_parallel

from otel_torch._report.read.files import find_files

SPANS_PER_STEP = 5
RATIO_SPANS, RATIO_RECOMPILES = 200_000, 50_000
REPORT = """
from otel_torch.cli import main
assert main() == 0
"""
BARE = """
import json, sys
for path in sys.argv[1:]:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
"""
# VmHWM, because ru_maxrss is inherited from this process, which is large once it has written the input.
SAY_PEAK = """
import re, sys
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""
ZOOM = """async () => {
  const times = [];
  for (let i = 0; i < 20; i++) {
    const began = performance.now();
    document.getElementById(i % 2 ? "zoom-out" : "zoom-in").click();
    document.getElementById("scroller").scrollTop += 300;
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    times.push(performance.now() - began);
  }
  return times.sort((a, b) => a - b);
}"""


class Run(NamedTuple):
    cpu: float
    megabytes: float
    stdout: str


def run(script: str, *arguments: object) -> Run:
    """Of a whole new process, from its start to its exit."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-c", script + SAY_PEAK, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Run(cpu, int(result.stderr.split()[-1]) * 1024 / 1e6, result.stdout)


def write_straggler(folder: Path, ranks: int, spans: int) -> int:
    """Writes a job in which every step is kept, and returns the rank that is late."""
    folder.mkdir()
    late = ranks - 3
    steps = spans // ranks // SPANS_PER_STEP
    data_parallel(folder, ranks, steps, lambda rank, step: {"compute": 0.1} if rank == late else {})
    return late


def write_recompiles(folder: Path, spans: int) -> None:
    """Nothing but recompiles of 100 functions, each for a reason that no other has."""
    folder.mkdir()
    with Writer(folder) as writer:
        for number in range(spans):
            turn, frame = divmod(number, 100)
            reason = f"{frame}/{turn - 1}: tensor 'x' size mismatch at index 0. expected 4, actual {number}"
            writer.compile(f"function_{frame}", f"{frame}/{turn}", number, 0.5, reason if turn else None)


def beside_json_loads(what: str, folder: Path, rounds: int) -> None:
    """Prints the report's CPU time over that of parsing the same lines and keeping nothing."""
    files = find_files([folder])
    if any(path.suffix == ".gz" for path in files):
        sys.exit(f"{folder} holds packed files, which the bare parse cannot read. Unpack them first.")
    commands = {"report": (REPORT, "report", folder), "bare": (BARE, *files)}
    spans = sum(job["spans"] for job in json.loads(run(*commands["report"], "--json").stdout)["jobs"])
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for number in range(rounds):
        for name in sorted(commands, reverse=number % 2 == 1):
            runs[name].append(run(*commands[name]))
    ratios = [ours.cpu / bare.cpu for ours, bare in zip(runs["report"], runs["bare"], strict=True)]
    cpu = {name: median(each.cpu for each in runs[name]) for name in runs}
    print(
        f"{what}, {spans:,} spans: {median(ratios):.2f} times a bare json.loads "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds; {cpu['report']:.2f} s of CPU against "
        f"{cpu['bare']:.2f} s), peak memory {max(each.megabytes for each in runs['report']):.0f} MB"
    )


def report(folder: Path, ranks: int, spans: int) -> float:
    """Writes a job with one straggler, reports on it with a page, prints the cost, and returns the CPU seconds."""
    late = write_straggler(folder, ranks, spans)
    size = sum(path.stat().st_size for path in folder.iterdir())
    began = time.perf_counter()
    cpu, megabytes, stdout = run(REPORT, "report", folder, "--json", "--html", folder / "page.html")
    wall = time.perf_counter() - began
    diagnosis = json.loads(stdout)
    assert [(found["rank"], found["cause"]) for found in diagnosis["findings"]] == [(late, "compute")]
    print(
        f"{diagnosis['jobs'][0]['spans']:>9,} spans, {ranks:>3} ranks, {size / 1e6:4.0f} MB: "
        f"{wall:5.1f} s ({cpu:.1f} s of CPU), peak memory {megabytes:.0f} MB"
    )
    return cpu


def browse(path: Path) -> None:
    from browser import chromium, opened

    with chromium() as browser:
        began = time.perf_counter()
        with opened(browser, path) as page:
            loaded = time.perf_counter() - began
            times = page.evaluate(ZOOM)
    print(
        f"its page is {path.stat().st_size / 1e6:.1f} MB and opens in {loaded:.1f} s; "
        f"a zoom and scroll takes {times[len(times) // 2]:.0f} ms (slowest of {len(times)}: {times[-1]:.0f} ms)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="of the report and the bare parse, in turn")
    parser.add_argument("--files", type=Path, metavar="DIR", help="a folder of *.jsonl, in place of synthetic input")
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=512, help="of the job whose page is opened")
    parser.add_argument("--no-browser", action="store_true")
    arguments = parser.parse_args()
    if arguments.files:
        beside_json_loads(str(arguments.files), arguments.files, arguments.rounds)
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_straggler(Path(scratch, "steps"), 8, RATIO_SPANS)
        beside_json_loads("steps of 8 ranks", Path(scratch, "steps"), arguments.rounds)
        write_recompiles(Path(scratch, "recompiles"), RATIO_RECOMPILES)
        beside_json_loads("distinct recompiles", Path(scratch, "recompiles"), arguments.rounds)
        small = report(Path(scratch, "small"), 8, arguments.spans // 10)
        large = report(Path(scratch, "large"), 8, arguments.spans)
        print(f"ten times the input takes {large / small:.1f} times the CPU")
        report(Path(scratch, "wide"), arguments.ranks, arguments.ranks * 100 * SPANS_PER_STEP)
        if not arguments.no_browser:
            browse(Path(scratch, "wide", "page.html"))


if __name__ == "__main__":
    main()
