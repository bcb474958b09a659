"""The alert rules under promtool, and every query of the rules and the dashboard against a real job's metrics."""

import json
import re
import subprocess
import time

import harness
import pytest
import yaml
from stack.servers import get, program

from otel_torch.report.findings.waits import NOT_A_WAIT

DEPLOY = harness.ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/otel-torch.json").read_text())
QUERIES = [(panel["title"], target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SERVICE = "every-trouble"

EVERY_TROUBLE = """
import os, time
import torch, torch._dynamo, torch.distributed as dist
from torch.monitor import _WaitCounter

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        time.sleep(0.1 * rank)
        with _WaitCounter("pytorch.storage").guard():
            return torch.ones(4, 8)

for batch in torch.utils.data.DataLoader(Samples(), batch_size=None):
    model(batch).sum().backward()
    optimizer.step()

@torch.compile(backend="eager", dynamic=False)
def changing(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2

torch._dynamo.config.recompile_limit = 4
for size in range(1, 7):
    changing(torch.ones(size))

# More slow waits at once than the plugin's queue holds.
burst = _WaitCounter("pytorch.burst")
for _ in range(20_000):
    with burst.guard():
        sum(range(300))

if rank == 1:
    with _WaitCounter("pytorch.checkpoint").guard():
        time.sleep(8)
dist.all_reduce(torch.ones(1))
if rank == 0:
    time.sleep(6)
os._exit(0)
"""


@pytest.fixture(scope="module")
def during_the_job(stack, tmp_path_factory):
    """Gives the labels of each series that a query returned at any time during the job."""
    began = time.time()
    harness.run(
        tmp_path_factory.mktemp("trouble"),
        EVERY_TROUBLE,
        ranks=2,
        messages=None,
        OTEL_SERVICE_NAME=SERVICE,
        OTEL_TORCH_DIR=None,
        OTEL_EXPORTER_OTLP_ENDPOINT=stack.otlp_http,
        OTEL_METRIC_EXPORT_INTERVAL=300,
        OTEL_TORCH_STALL_TIMEOUT=3,
        OTEL_TORCH_SLOW_WAIT="2us",
        OTEL_TORCH_DETAIL="normal",
    )
    window = {"start": began, "end": time.time(), "step": 0.5}

    def series(query):
        found = json.loads(get(f"{stack.prometheus}/api/v1/query_range", query=query, **window))["data"]["result"]
        return [each["metric"] for each in found if any(value != "NaN" for _, value in each["values"])]

    return series


def skip_without_collective_durations(query):
    if "pytorch_collective_duration" in query and not harness.HAS_HOOKS:
        pytest.skip("collectives have durations from torch 2.14")


@pytest.mark.stack
def test_promtool_passes_the_rules_and_each_alert_fires_in_some_case():
    for arguments in (["check", "rules", "alerts.yaml"], ["test", "rules", "alerts.test.yaml"]):
        result = subprocess.run([program("promtool"), *arguments], cwd=DEPLOY, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    cases = yaml.safe_load((DEPLOY / "alerts.test.yaml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES}


@pytest.mark.stack
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule['alert']} {rule['labels'].get('signal', '')}".strip())
def test_each_alert_matches_a_real_job_when_minutes_pass_as_seconds(during_the_job, rule):
    skip_without_collective_durations(rule["expr"])
    query = re.sub(r"\b(\d+)m\b", r"\1s", rule["expr"]).replace(" * 60", "")
    matched = [labels for labels in during_the_job(query) if labels["job"] == SERVICE]
    assert matched
    named = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
    assert all(named <= set(labels) for labels in matched)
    if "pytorch_rank" in named:
        assert "1" in {labels["pytorch_rank"] for labels in matched}


@pytest.mark.stack
@pytest.mark.parametrize(("title", "query"), QUERIES, ids=[title for title, _ in QUERIES])
def test_each_dashboard_query_returns_data(during_the_job, title, query):
    skip_without_collective_durations(query)
    assert during_the_job(query.replace("$service", SERVICE).replace("$job_id", ".*").replace("$__rate_interval", "5s"))


@pytest.mark.stack
def test_each_dashboard_variable_has_values(during_the_job):
    queries = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    assert len(queries) == 2
    for query in queries:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        assert any(label in labels for labels in during_the_job(selector.replace("$service", SERVICE)))


def test_the_report_the_alerts_and_the_dashboard_leave_out_the_same_counters():
    text = " ".join([*(rule["expr"] for rule in RULES), *(query for _, query in QUERIES)])
    patterns = re.findall(r'pytorch_wait_counter_name!~("[^"]+")', text)
    assert set(map(json.loads, patterns)) == {f".*({NOT_A_WAIT.pattern}).*"}
