"""How `otel-torch report` scales with the size of its input, and its page with the number of ranks.

python benchmarks/report.py [--spans 1000000] [--ranks 512] [--no-browser]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "cli"))

from synthetic import data_parallel

SPANS_PER_STEP = 5
# VmHWM, because ru_maxrss is inherited from this process, which is large once it has written the input.
MEASURED = """
import re, sys, time
from otel_torch.cli import main
main()
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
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


def report(folder: Path, ranks: int, spans: int) -> float:
    """Writes a job with one straggler, reports on it, prints the cost, and returns the CPU seconds."""
    folder.mkdir()
    late = ranks - 3
    steps = spans // ranks // SPANS_PER_STEP
    data_parallel(folder, ranks, steps, lambda rank, step: {"compute": 0.1} if rank == late else {})
    size = sum(path.stat().st_size for path in folder.iterdir())
    began = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "report", str(folder), "--json", "--html", str(folder / "page.html")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    wall = time.perf_counter() - began
    cpu, kilobytes = map(float, result.stderr.split()[-2:])
    diagnosis = json.loads(result.stdout)
    assert [(found["rank"], found["cause"]) for found in diagnosis["findings"]] == [(late, "compute")]
    print(
        f"{diagnosis['jobs'][0]['spans']:>9,} spans, {ranks:>3} ranks, {size / 1e6:4.0f} MB: "
        f"{wall:5.1f} s ({cpu:.1f} s of CPU), peak memory {kilobytes * 1024 / 1e6:.0f} MB"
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
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=512, help="of the job whose page is opened")
    parser.add_argument("--no-browser", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small = report(Path(scratch, "small"), 8, arguments.spans // 10)
        large = report(Path(scratch, "large"), 8, arguments.spans)
        print(f"ten times the input takes {large / small:.1f} times the CPU")
        report(Path(scratch, "wide"), arguments.ranks, arguments.ranks * 100 * SPANS_PER_STEP)
        if not arguments.no_browser:
            browse(Path(scratch, "wide", "page.html"))


if __name__ == "__main__":
    main()
