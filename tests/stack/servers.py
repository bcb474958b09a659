"""The real Collector, Jaeger and Prometheus, on free loopback ports. `make stack` builds them."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import yaml
from harness import ROOT, environment, eventually, free_port

CACHE = Path(os.environ.get("CACHE_DIR") or Path.home() / ".cache" / "otel-torch")


def program(name):
    path = shutil.which(name, path=os.pathsep.join([str(CACHE / "bin"), str(CACHE / "conda/bin"), os.environ["PATH"]]))
    assert path, f"{name} is missing: see docs/development.md"
    return path


def get(url, **query):
    with urlopen(f"{url}?{urlencode(query)}", timeout=30) as response:
        return response.read().decode()


class Servers:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._processes = []

    def start(self, name, *arguments, ready, **env):
        log = self.folder / f"{name}.log"
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [program(name), *arguments], env=environment(**env), stdout=output, stderr=output
            )
        self._processes.append(process)

        def answers():
            assert process.poll() is None, log.read_text()
            try:
                return get(ready) is not None
            except OSError:
                return False

        eventually(answers)

    def start_collector(self, *configs, jaeger="http://127.0.0.1:1"):
        """Runs the committed file, with `configs` merged over it. Sets the three addresses that it serves."""
        http, grpc, metrics = (f"127.0.0.1:{free_port()}" for _ in range(3))
        self.otlp_http, self.otlp_grpc, self.metrics = f"http://{http}", f"http://{grpc}", metrics
        self.start(
            "otelcol",
            *(f"--config={path}" for path in (ROOT / "collector-config.yaml", *configs)),
            ready=f"http://{metrics}/metrics",
            OTLP_HTTP_ADDRESS=http,
            OTLP_GRPC_ADDRESS=grpc,
            PROMETHEUS_ADDRESS=metrics,
            JAEGER_ENDPOINT=jaeger,
        )

    def post_traces(self, line):
        urlopen(Request(f"{self.otlp_http}/v1/traces", line, {"Content-Type": "application/json"}), timeout=30).close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in reversed(self._processes):
            process.kill()
            process.wait()


class Stack(Servers):
    def __enter__(self):
        try:
            self.start_collector(jaeger=self._start_jaeger())
            self._start_prometheus()
        except BaseException:
            self.__exit__()
            raise
        return self

    def traces(self, service, **query):
        return json.loads(get(f"{self.jaeger}/api/traces", service=service, limit=1000, **query))["data"] or []

    def query(self, promql):
        return json.loads(get(f"{self.prometheus}/api/v1/query", query=promql))["data"]["result"]

    def _start_jaeger(self):
        otlp, query, grpc = (f"127.0.0.1:{free_port()}" for _ in range(3))
        self.jaeger = f"http://{query}"
        addresses = {"JAEGER_OTLP_ADDRESS": otlp, "JAEGER_UI_ADDRESS": query, "JAEGER_GRPC_ADDRESS": grpc}
        self.start(
            "jaeger", f"--config={ROOT / 'deploy/jaeger.yaml'}", ready=f"{self.jaeger}/api/services", **addresses
        )
        return f"http://{otlp}"

    def _start_prometheus(self):
        config = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [self.metrics]}]
        (self.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        self.prometheus = f"http://{address}"
        self.start(
            "prometheus",
            f"--config.file={self.folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={self.folder / 'prometheus'}",
            f"--web.listen-address={address}",
            ready=f"{self.prometheus}/-/ready",
        )
