"""A package index on loopback with one tiny wheel, whose answers may be cached."""

import io
import threading
import zipfile
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

with zipfile.ZipFile(_WHEEL := io.BytesIO(), "w") as wheel:
    wheel.writestr("demo.py", "")
    wheel.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
    wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("demo-1.0.dist-info/RECORD", "")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self) -> bytes:
        is_the_wheel = self.path.endswith(".whl")
        body = _WHEEL.getvalue() if is_the_wheel else b'<a href="/demo-1.0-py3-none-any.whl">demo</a>'
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if is_the_wheel else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "max-age=31536000")
        self.end_headers()
        return body

    def log_message(self, *_: object) -> None:
        pass


@cache
def address() -> str:
    """Starts the index at the first call, and returns its HOST:PORT."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"
