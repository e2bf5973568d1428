"""A Hugging Face hub on the loopback interface, which serves directories as repositories."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

COMMIT = "1" * 40


@contextmanager
def serve_hub(root_directory) -> Iterator[SimpleNamespace]:
    """Serve `root_directory/OWNER/NAME`. Yield `.url`, and `.request_paths`, which grows with each request."""
    request_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            request_paths.append(self.path)
            repository, _, revision_and_file = self.path.strip("/").partition("/resolve/")
            path = root_directory / repository / revision_and_file.partition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if path.is_file() else 404)
            if not path.is_file():
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", request_paths=request_paths)
        server.shutdown()
