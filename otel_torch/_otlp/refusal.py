"""Why an endpoint took none of a request."""

CREDENTIALS = "set the credentials in OTEL_EXPORTER_OTLP_HEADERS, as in authorization=Bearer%20TOKEN"
TLS = "check the scheme (http or https), and name the server's CA file in OTEL_EXPORTER_OTLP_CERTIFICATE"


class Refused(Exception):
    def __init__(
        self,
        cause: str,
        fix: str,
        *,
        retry_after: float | None = None,
        unreachable: bool = False,
        unsupported: bool = False,
    ) -> None:
        super().__init__(cause)
        self.fix = fix
        self.retry_after = retry_after  # The seconds that a busy server asks for, or 0. None if it is not busy.
        self.unreachable = unreachable  # No server answered.
        self.unsupported = unsupported  # The server is there, and has no such signal.
