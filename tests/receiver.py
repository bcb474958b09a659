"""OTLP receivers on a free loopback port. The HTTP one can misbehave."""

import base64
import contextlib
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from telemetry import Telemetry

REQUESTS = {"/v1/traces": traces.ExportTraceServiceRequest, "/v1/metrics": metrics.ExportMetricsServiceRequest}


def as_json(message):
    def hex_ids(node):
        if isinstance(node, list):
            return [hex_ids(item) for item in node]
        if isinstance(node, dict):
            return {k: base64.b64decode(v).hex() if k.endswith("Id") else hex_ids(v) for k, v in node.items()}
        return node

    return hex_ids(MessageToDict(message, use_integers_for_enums=True))


class Receiver:
    """`mode` is "ok", "hang", "garbage" or an HTTP status, and may be changed at any time."""

    def __init__(self, mode="ok", port=0):
        self.mode, self.requests, self.headers, self.connections = mode, [], [], 0
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def setup(self):
                receiver.connections += 1
                super().setup()

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.headers.append({name.lower(): value for name, value in self.headers.items()})
                mode = receiver.mode if self.path in REQUESTS else 404
                if mode in ("hang", "garbage") or receiver._closed.is_set():
                    self.close_connection = True
                    return receiver._closed.wait() if mode == "hang" else self.wfile.write(b"\x00\xffnot http\n")
                if mode == "ok":
                    receiver.requests.append(as_json(REQUESTS[self.path].FromString(body)))
                self.send_response(200 if mode == "ok" else mode)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._server.handle_error = lambda *args: None  # A job that exits drops its connections.
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    telemetry = property(lambda self: Telemetry(list(self.requests)))

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


class GrpcReceiver:
    """`answer(context, number)` gives the reply's bytes, or aborts."""

    def __init__(self, answer=lambda context, number: b""):
        import grpc

        self._answer = answer
        self.requests, self.headers = [], []
        self._server = grpc.server(ThreadPoolExecutor(2))
        for service, request in zip(("trace.v1.Trace", "metrics.v1.Metrics"), REQUESTS.values(), strict=True):
            export = grpc.unary_unary_rpc_method_handler(self._export, request.FromString)
            name = f"opentelemetry.proto.collector.{service}Service"
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"Export": export})])
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _export(self, request, context):
        self.headers.append(dict(context.invocation_metadata()))
        self.requests.append(as_json(request))
        return self._answer(context, len(self.requests))

    telemetry = property(lambda self: Telemetry(list(self.requests)))

    def close(self):
        self._server.stop(0).wait()


@contextlib.contextmanager
def server(answer, tls=None):
    """`answer(path, number)` gives the status, headers and body. Yields the URL and the requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            status, headers, body = answer(self.path, len(seen))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            self.close_connection = True

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{listener.server_port}", seen
        finally:
            listener.shutdown()


def accept(path, number):
    return 200, {}, b""


def self_signed(folder):
    """A server's TLS context for 127.0.0.1, its certificate and its key."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls, certificate, key


def partial_success(rejected, reason):
    """A reply's bytes. They are the same for both signals."""
    reply = traces.ExportTraceServiceResponse(partial_success={"rejected_spans": rejected, "error_message": reason})
    return reply.SerializeToString()
