"""Serves a folder on loopback as the Hub serves a data set, for the real client to read by its id."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow.parquet as pq
import yaml

from tests.support import media, sources

SHA = "0" * 40


def librispeech(folder):
    """Write a repository with the configurations, splits and columns of openslr/librispeech_asr, and return it."""
    import datasets

    splits = {
        "all": "train.clean.100 train.clean.360 train.other.500 "
        "validation.clean validation.other test.clean test.other",
        "clean": "train.100 train.360 validation test",
        "other": "train.500 validation test",
    }
    root, ids, card = folder / "librispeech_asr", [f"2277-149896-000{at}" for at in range(2)], []
    clips = sources.embedded(media.wave(folder / f"{name}.flac", 0.5, seed=at) for at, name in enumerate(ids))
    for config, names in splits.items():
        files = [{"split": split, "path": f"{config}/{split}/*.parquet"} for split in names.split()]
        card.append({"config_name": config, "data_files": files, "default": config == "all"})
        for split in names.split():
            columns = {"file": [f"/home/uploader/LibriSpeech/{name}.flac" for name in ids], "audio": clips}
            columns |= {"text": [f"{config} {split} {at}".upper() for at in range(2)]}
            columns |= {"speaker_id": [2277] * 2, "chapter_id": [149896] * 2, "id": ids}
            (root / config / split).mkdir(parents=True)
            table = sources.with_features(columns, audio=datasets.Audio(sampling_rate=16000))
            pq.write_table(table, root / config / split / "0000.parquet")
    (root / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
    return root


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
