"""A hub on loopback that serves folders as repositories, and records what it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repo -> branch or commit -> (commit, {name: content})
        self.tokens = {}  # gated repo -> the token that opens it
        self.sent = []  # (file name, bytes, whether a range)
        self.lists_sizes = True
        self.serves_ranges = True
        self.failure = None  # a status that answers everything
        self.file_failure = None  # one that answers every request for a file
        self.first_failure = None  # one that answers each distinct request the first time
        self.requests = []  # (method, path, range)
        self.credentials = set()  # every Authorization header
        self.storage = None  # another hub, to which requests for a file's bytes are redirected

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
def serve_hub(tls=None):
    with MockHub(tls) as hub:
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
        request = self.command, path, self.headers["Range"]
        is_first = request not in hub.requests
        hub.requests.append(request)
        hub.credentials.add(self.headers["Authorization"])
        is_file = "/resolve/" in path
        status = hub.failure or (is_file and hub.file_failure) or (is_first and hub.first_failure)
        if status:
            return self.reply(status)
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
        if hub.storage and self.command == "GET":
            return self.reply(302, {"Location": hub.storage.url + path})
        return self.send_file(name, files[name], commit)

    do_GET = do_HEAD = answer  # noqa: N815

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ranged = bool(wanted) and self.server.serves_ranges
        if ranged:
            first, last = map(int, wanted.groups())
            if first >= len(content):
                return self.reply(416)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content = content[first : last + 1]
        if self.command == "GET":
            self.server.sent.append((name, len(content), ranged))
        return self.reply(206 if ranged else 200, headers, content)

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
