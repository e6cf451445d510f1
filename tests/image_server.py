import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from samples import encoded, noise
from vlmexp.data import downloads


@pytest.fixture
def server(monkeypatch):
    """Pictures on loopback. `/together/N` answers only when four requests are waiting at once."""
    hits, barrier = Counter(), threading.Barrier(4, timeout=20)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hits[path := self.path.partition("?")[0]] += 1
            status, body, headers = 200, encoded(noise((8, 8), len(path))), {}
            if path.startswith("/together"):
                barrier.wait()
            elif path == "/silent":
                return time.sleep(0.5)
            elif path == "/gone" or path == "/down" or (path == "/flaky" and hits[path] < 3):
                status = 404 if path == "/gone" else 503
            elif path == "/moved":
                status, headers = 302, {"Location": "/here"}
            elif path == "/announced":
                headers = {"Content-Length": "300000000"}
            elif path in ("/endless", "/login"):
                body = b"<html>" * (10_000 if path == "/endless" else 1)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http.server_port}", hits
        http.shutdown()
