"""Remakes the pictures in docs/images: `make screenshots`.

Jaeger 2 built from its Go module has no web page, and conda-forge's jaeger-all-in-one has the page but no
OTLP. So the page comes from the one, and its API calls are answered by the other.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from harness import ROOT, eventually, free_port, run
from playwright.sync_api import sync_playwright
from stack.servers import CACHE, Stack, program

FAILURE = """
labels = {"cat": 0, "dog": 1}
target = labels["Dog" if dist.get_rank() == 2 else "dog"]
dist.barrier()
"""


LOGS = """import time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def log_images():
    time.sleep(0.8)
for step in range(1, 151):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    if step % 10 == 0:
        log_images()
    time.sleep(0.02)
"""


def start_page_server(stack):
    if not (CACHE / "conda/bin/jaeger-all-in-one").exists():
        verb = "install" if (CACHE / "conda").exists() else "create"
        subprocess.run(
            ["micromamba", verb, "-y", "-p", CACHE / "conda", "-c", "conda-forge", "jaeger-all-in-one"], check=True
        )
    listeners = [
        "query.http-server.host-port",
        "query.grpc-server.host-port",
        "admin.http.host-port",
        "http-server.host-port",
    ]
    listeners += [f"collector.{kind}-server.host-port" for kind in ("http", "grpc")]
    listeners += [
        f"processor.{kind}.server-host-port" for kind in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    ]
    addresses = {name: f"127.0.0.1:{free_port()}" for name in listeners}
    url = f"http://{addresses['query.http-server.host-port']}"
    flags = [f"--{name}={address}" for name, address in addresses.items()]
    flags.append(f"--reporter.grpc.host-port={addresses['collector.grpc-server.host-port']}")
    stack.start("jaeger-all-in-one", *flags, ready=url, JAEGER_DISABLED="true")
    return url


def shoot_the_report(page, folder):
    """The straggler example, in which rank 2 then fails."""
    script = (ROOT / "examples/straggler.py").read_text().replace("dist.destroy_process_group()\n", FAILURE)
    job = run(folder, script, ranks=3, torchrun=True, code=1, messages=None)
    path = folder / "report.html"
    subprocess.run([sys.executable, "-m", "otel_torch", "report", job.directory, "--html", path], check=True)
    path.write_text(path.read_text().replace(f"{folder}/", ""))
    page.set_viewport_size({"width": 1280, "height": 1150})
    page.goto(path.as_uri())
    page.get_by_role("button", name="Show on timeline").last.click()
    page.evaluate("window.scrollTo(0, 0)")
    page.wait_for_timeout(1000)
    box = page.locator("#timeline").bounding_box()
    down_to_the_timeline = {"x": 0, "y": 0, "width": 1280, "height": box["y"] + box["height"] + 8}
    page.screenshot(path=ROOT / "docs/images/report.png", full_page=True, clip=down_to_the_timeline)


def main():
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack, sync_playwright() as playwright:
        url = start_page_server(stack)
        export = {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.otlp_http, "OTEL_TORCH_DIR": None}
        # Under a relative name, since the picture shows it.
        script = f"exec(compile({(ROOT / 'examples/train.py').read_text()!r}, 'examples/train.py', 'exec'))"
        run(Path(folder, "train"), script, TORCHINDUCTOR_CACHE_DIR=Path(folder, "cache"), **export)
        run(Path(folder, "straggler"), ROOT / "examples/straggler.py", ranks=3, torchrun=True, **export)
        run(
            Path(folder, "logs"),
            f"exec(compile({LOGS!r}, 'finetune.py', 'exec'))",
            OTEL_SERVICE_NAME="finetune.py",
            **export,
        )
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=program("chromium"), args=quiet).new_page()
        page.route("**/api/**", lambda r: r.fulfill(response=r.fetch(url=r.request.url.replace(url, stack.jaeger))))

        def shoot(name, service, tag, height, expand=None):
            found = eventually(lambda: stack.traces(service, tags=json.dumps(tag)))
            trace = max(found, key=lambda trace: len(trace["spans"]))  # A profile or an exit may have that number too.
            page.set_viewport_size({"width": 1400, "height": height})
            page.goto(f"{url}/trace/{trace['traceID']}?uiEmbed=v0&uiTimelineHideMinimap=1")
            page.wait_for_selector(".span-name")
            divider = page.locator(".VerticalResizer--dragger, .TimelineColumnResizer--dragger").bounding_box()
            page.mouse.move(divider["x"], divider["y"] + 10)
            page.mouse.down()
            page.mouse.move(520, divider["y"] + 10, steps=5)
            page.mouse.up()
            if expand:
                page.locator(".span-name", has_text=expand).first.click()
                page.locator(".AccordianKeyValues--header").first.click()
            page.mouse.move(0, 0)
            page.wait_for_timeout(500)
            page.screenshot(path=ROOT / "docs/images" / name)

        shoot("startup.png", "train.py", {"pytorch.step.number": "0"}, 900)
        shoot("recompile.png", "train.py", {"pytorch.step.number": "16"}, 900, expand="dynamo forward")
        shoot("straggler.png", "straggler.py", {"pytorch.step.number": "4"}, 440)
        shoot("finding.png", "finetune.py", {"pytorch.finding.kind": "slow_steps"}, 620, expand="finding")
        shoot_the_report(page, Path(folder, "report"))


if __name__ == "__main__":
    main()
