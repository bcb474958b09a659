"""The shape of the package."""

import ast
import re
import subprocess
import sys

from harness import ROOT, environment

from otel_torch._diagnosis.catalog import RULES
from otel_torch._schema import names as _names
from otel_torch._schema import probes

PACKAGE = ROOT / "otel_torch"
SOURCES = sorted(PACKAGE.rglob("*.py"))
MODULE_TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Modules")[2].partition("\n## ")[0]
LAYERS = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in MODULE_TABLE.splitlines() if row.startswith("| `")]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


def layer_of(name):
    (index,) = [index for index, names in enumerate(LAYERS) if name.replace("__main__", "cli") in names]
    return index


def test_imports_point_downward():
    for path in SOURCES:
        own = parts_of(path)
        for parts in (name.split(".")[1:] for name in imports_of(path) if name.startswith("otel_torch.")):
            if parts[0] not in ("__version__", own[0]):
                assert layer_of(parts[0]) >= layer_of(own[0]), (path, parts)
                assert not {parts[0], own[0]} <= {"_probes", "_stall", "_export"}, (path, parts)
            elif own[0] == "_probes":
                assert parts[1] == own[1], (path, parts)


def test_only_the_torch_package_imports_torch_and_the_report_imports_no_sdk():
    for path in SOURCES:
        roots = {name.split(".")[0] for name in imports_of(path)}
        assert "torch" not in roots or parts_of(path)[0] in ("_torch", "_commands"), path
        assert "opentelemetry" not in roots or parts_of(path)[0] not in ("_report", "_diagnosis"), path


def test_the_diagnosis_is_pure():
    pure = {"__future__", "array", "bisect", "collections", "dataclasses", "enum", "functools", "heapq", "itertools"}
    pure |= {"errno", "hashlib", "math", "re", "shlex", "signal", "statistics", "typing", "zlib"}
    ours = ("otel_torch._diagnosis", "otel_torch._schema", "otel_torch._base.wording")
    for path in (path for path in SOURCES if parts_of(path)[0] == "_diagnosis"):
        assert [name for name in imports_of(path) if name.split(".")[0] not in pure and not name.startswith(ours)] == []


def test_a_job_loads_nothing_that_only_a_report_needs(run):
    script = """
    import sys, torch, otel_torch
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    otel_torch.flush()
    fact(loaded=[name for name in sys.modules if name.startswith(("msgspec", "otel_torch._report"))])
    """
    assert run(script).facts == {"loaded": []}


def test_no_command_imports_torch_even_indirectly():
    commands = ", ".join(f"otel_torch._commands.{name}" for name in ("run", "report", "send", "doctor"))
    code = f"import sys, otel_torch.cli, {commands}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


def test_no_telemetry_name_is_spelt_out_away_from_its_declaration():
    declared = {key for key in _names.ATTRIBUTES if "." in key} | {metric.name for metric in _names.METRICS}
    for path in (path for path in SOURCES if parts_of(path)[0] != "_schema"):
        literals = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert literals & declared == set(), path


def test_no_private_name_of_torch_is_read_outside_its_package():
    for path in (path for path in SOURCES if parts_of(path)[0] != "_torch"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        spelt = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)] + list(imports_of(path))
        assert [name for name in spelt if re.match(r"torch\.(.*\.)?_[^_]", name)] == [], path


def test_each_rule_and_probe_needs_only_probes_that_come_before_it():
    order = [probe.name for probe in probes.PROBES]
    assert all(set(probe.needs) <= set(order[:index]) for index, probe in enumerate(probes.PROBES))
    assert all(set(rule.probes) <= set(order) and rule.find.__doc__ for rule in RULES)
