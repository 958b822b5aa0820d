"""A hub on loopback that serves folders as repositories, and records what it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repo -> branch or commit -> (commit, {name: content})
        self.tokens = {}  # gated repo -> the token that opens it
        self.sent = []  # (file name, bytes, whether a range)
        self.lists_sizes = True
        self.serves_ranges = True
        self.failure = None  # a status that answers everything

    def publish(self, repo, folder, revision="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join([revision.encode(), *files.values()])).hexdigest()
        self.revisions.setdefault(repo, {}).update(
            dict.fromkeys((revision, commit), (commit, files))
        )
        return commit

    def downloaded(self):
        return {name for name, _, ranged in self.sent if not ranged}

    def bytes_sent(self, name):
        return sum(size for file, size, _ in self.sent if file == name)


@contextmanager
def serve_hub():
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.failure:
            return self.reply(hub.failure)
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)()", path)
        match = match or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not match:
            return self.reply(404)
        repo, revision, name = map(unquote, match.groups())
        if repo not in hub.revisions:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.revisions[repo]:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repo][revision]
        if not name:
            siblings = [
                {"rfilename": file, "size": len(content) if hub.lists_sizes else None}
                for file, content in files.items()
            ]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, body=json.dumps(info).encode())
        if repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        return self.send_file(name, files[name], commit)

    do_GET = do_HEAD = answer  # noqa: N815

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ranged = bool(wanted) and self.server.serves_ranges
        if ranged:
            first, last = map(int, wanted.groups())
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content = content[first : last + 1]
        if self.command == "GET":
            self.server.sent.append((name, len(content), ranged))
        self.reply(206 if ranged else 200, headers, content)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            try:
                self.wfile.write(body)
            except ConnectionError:  # the client has all that it wants
                self.close_connection = True

    def log_message(self, *_):
        pass
