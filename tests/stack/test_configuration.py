"""The committed configuration, and its snippets, as the real programs read them."""

import json
import re
import subprocess

import pytest
import yaml
from harness import ROOT, environment, eventually, run
from stack.servers import Servers, program
from telemetry import Telemetry

pytestmark = pytest.mark.stack

SNIPPETS = ROOT / "deploy/snippets"


def test_every_snippet_is_in_the_docs_and_is_tried_here():
    shown = set(re.findall(r"deploy/snippets/(\w+)\.yaml", (ROOT / "docs/collector.md").read_text()))
    assert shown == {path.stem for path in SNIPPETS.iterdir()} == {"filter", "sample", "redact"}


def test_every_default_address_is_loopback():
    for name in ("collector-config.yaml", "collector-fleet.yaml", "deploy/jaeger.yaml"):
        endpoints = re.findall(r"endpoint: (.*)", (ROOT / name).read_text())
        assert len(endpoints) >= 3
        assert all(re.fullmatch(r"\$\{env:\w+:-(http://)?127\.0\.0\.1:\d+\}", each) for each in endpoints)


def test_compose_pins_its_images_publishes_on_loopback_and_mounts_files_that_exist():
    command = [program("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.run(command, env=environment(), capture_output=True, check=True).stdout)[
        "services"
    ]
    watch = services.pop("watch")
    assert services.keys() == {"collector", "jaeger", "prometheus", "grafana"}
    assert "ports" not in watch
    assert watch["volumes"][0] in services["collector"]["volumes"]
    assert watch["command"][1] == watch["volumes"][0]["target"] == services["collector"]["environment"]["FILES_DIR"]
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / watch["build"]["dockerfile"]).read_text(), re.M)
    assert {(ROOT / name).exists() for line in copied for name in line.split()} == {True}
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all((ROOT / volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")
    used = (ROOT / "collector-config.yaml").read_text() + (ROOT / "deploy/jaeger.yaml").read_text()
    assert all(f"env:{name}:" in used for each in ("collector", "jaeger") for name in services[each]["environment"])


SCRIPT = """
import contextlib, threading, time, torch, otel_torch
def fail(graph, inputs):
    raise RuntimeError("hunter2")
def function(x, text):
    torch._dynamo.graph_break("hunter2")
    return x + len(text)
for text in ("hunter2", "other"):
    torch.compile(function, backend="eager")(torch.ones(1), text)
with contextlib.suppress(Exception):
    torch.compile(lambda x: x * 2, backend=fail)(torch.ones(1))
thread = threading.Thread(target=fail, args=(None, None))
thread.start()
thread.join()
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(400):
    optimizer.step()
with otel_torch.lease(0.1, "short"):
    time.sleep(1), "hunter2"
"""


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    return run(tmp_path_factory.mktemp("job"), SCRIPT, messages=2, OTEL_TORCH_DETAIL="full")


def through(snippet, sent, folder):
    """What comes out of the Collector when the snippet is merged over the committed file."""
    output = folder / "out/traces.jsonl"
    output.parent.mkdir()
    pipelines = {"traces": {"exporters": ["file", "forward/files"]}}
    tap = {"exporters": {"file": {"path": str(output)}}, "service": {"pipelines": pipelines}}
    (folder / "tap.yaml").write_text(yaml.safe_dump(tap))
    with Servers(folder) as servers:
        servers.start_collector(SNIPPETS / f"{snippet}.yaml", folder / "tap.yaml")
        for line in next(sent.directory.glob("*.traces.jsonl")).read_bytes().splitlines():
            servers.post_traces(line)
        eventually(lambda: Telemetry.from_folder(output.parent).named("exit"))
        eventually(lambda: any(Telemetry.from_folder(each).named("exit") for each in servers.files.glob("*")))
    stored = "".join(path.read_text() for path in servers.files.glob("*/traces.jsonl"))
    return Telemetry.from_folder(output.parent), output.read_text() + stored


def test_the_filter_snippet_drops_phases_only(sent, tmp_path):
    telemetry, _ = through("filter", sent, tmp_path)
    kept = [span for span in sent.telemetry.spans if "pytorch.compile.phase" not in span.attributes]
    assert len(telemetry.spans) == len(kept) < len(sent.telemetry.spans)


def test_the_sample_snippet_thins_routine_steps_and_keeps_the_rest(sent, tmp_path):
    telemetry, _ = through("sample", sent, tmp_path)
    assert 5 < len(telemetry.named("step")) < 120
    assert len(telemetry.compiles()) == len(sent.telemetry.compiles())
    assert len(telemetry.named("stall")) == len(telemetry.named("startup")) == 1
    for name in ("recovered", "thread failed", "profile", "finding"):
        assert len(telemetry.named(name)) == len(sent.telemetry.named(name)) > 0


def test_the_redact_snippet_removes_the_secret(sent, tmp_path):
    telemetry, text = through("redact", sent, tmp_path)
    assert next(sent.directory.glob("*.traces.jsonl")).read_text().count("hunter2") >= 4
    assert "hunter2" not in text
    assert len(telemetry.spans) == len(sent.telemetry.spans)
