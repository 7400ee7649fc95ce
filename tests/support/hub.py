"""Serves a folder on loopback as the Hub serves a data set, for the real client to read by its id."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SHA = "0" * 40


@contextlib.contextmanager
def hub(name, folder):
    """Yields the value for HF_ENDPOINT."""

    def entry(path):
        kind, size = ("directory", 0) if path.is_dir() else ("file", path.stat().st_size)
        return {"type": kind, "path": str(path.relative_to(folder)), "size": size, "oid": SHA}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body, status = urlsplit(self.path), None, 200
            before, found, rest = unquote(url.path).partition(name)
            action, _, inner = (*rest.split("/", 3)[1:], "", "", "")[:3]
            path = folder / inner
            if found and not before.startswith("/api"):
                body = path.read_bytes() if path.is_file() else None
            elif found and action == "tree" and path.is_dir():
                body = json.dumps(
                    list(map(entry, path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()))
                ).encode()
            elif found and action != "tree":
                body = json.dumps([] if action == "paths-info" else {"id": name, "sha": SHA}).encode()
            if body and (wanted := self.headers["Range"]):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                body, status = body[first : last + 1], 206
            self.send_response(404 if body is None else status)
            self.send_header("X-Error-Code", "EntryNotFound" if found else "RepoNotFound")
            for header, value in {"Content-Length": len(body or b""), "ETag": SHA, "X-Repo-Commit": SHA}.items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body or b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
