"""A real `halfbyte serve` process on a free loopback port, which is always stopped again."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

HALFBYTE = [sys.executable, "-P", "-c", "from halfbyte.cli.main import main; main()"]
PATIENCE = 120  # seconds; only a hang should ever reach it
# Variables that `serve` would take from the developer's shell.
_AMBIENT = ("PORT", "HOSTNAME", "API_KEY", "VLLM_API_KEY", "MODEL_ID", "REVISION", "LOG_LEVEL")


def wait_until(condition, what, patience=PATIENCE):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The JSON objects of a server-sent event stream, without the closing [DONE]."""
        data = [line[5:].strip() for line in self.text.split("\n") if line.startswith("data:")]
        return [json.loads(item) for item in data if item != "[DONE]"]


class Metrics:
    """One scrape, as Prometheus's own parser reads it."""

    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have this name and these labels, or None if none has."""
        named = (sample for sample in self.samples if sample.name == name)
        found = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        return sum(found) if found else None


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    port: int = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None, on=None):
        """Sends a request and returns its connection, unread. Bytes go as they are, else JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = on or self.connect()
        connection.request(
            method, path, body, {"Content-Type": "application/json", **(headers or {})}
        )
        return connection

    def request(self, method, path, body=None, headers=None):
        return read_reply(self.send(method, path, body, headers))

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def scrape(self, headers=None):
        return Metrics(self.get("/metrics", headers).text)

    def metric(self, name, headers=None):
        """The sum of a Prometheus sample over its labels."""
        pattern = rf"^{re.escape(name)}(?:{{.*}})? (\S+)$"
        values = re.findall(pattern, self.get("/metrics", headers).text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))

    def wait_for_log(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"the server exited:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the server's log")

    def wait_until_ready(self):
        self.wait_for_log("curl ")


def read_reply(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def error_in(reply):
    return (reply.events() or [reply.json()])[-1]["error"]["message"]


def refusal(*arguments, env=None):
    """The one sentence with which `halfbyte serve ARGUMENTS` fails."""
    command = [*HALFBYTE, "serve", *map(str, arguments)]
    ended = subprocess.run(
        command, capture_output=True, text=True, env=environment(env), timeout=PATIENCE
    )
    assert (ended.returncode, ended.stdout) == (1, ""), ended.stderr
    lines = [line for line in ended.stderr.splitlines() if " INFO " not in line]
    assert len(lines) == 1, ended.stderr
    return lines[0]


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if name not in _AMBIENT}
    return inherited | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (extra or {})


@contextlib.contextmanager
def start_server(*arguments, env=None, ready=True, cwd=None, ulimit=None):
    """Runs `halfbyte serve ARGUMENTS`, on one thread unless they say otherwise.

    `ulimit` holds the shell's arguments for a limit to start under.
    """
    command = [*HALFBYTE, "serve", "--threads", "1", *map(str, arguments)]
    command += ["--host", "127.0.0.1", "--port", "0"]
    if ulimit:
        command = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *command]
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "server.log")
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(env),
                cwd=cwd,
            )
        server = Server(process, log_path)
        try:
            server.port = int(server.wait_for_log(r"Listening on https?://\S+:(\d+)")[1])
            if ready:
                server.wait_until_ready()
            yield server
        finally:
            if "--replicas" in command:  # lets it remove Ray's folder, or its application
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(PATIENCE)
            process.kill()  # the engine's process follows by itself
            process.wait()
            if "PYTEST_CURRENT_TEST" in os.environ:  # shown beside a failure
                print(server.log[-8000:], file=sys.stderr)
