"""Pictures, the messages that carry them, and a loopback web server to fetch them from."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from tests.support.corpus import case

SEER = "mistral3-vision-w4a16"


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(source):
    """OpenAI's part for a URL, a file's bytes or a Pillow image."""
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def seer_file(name):
    return case(SEER).root / SEER / name


def seer_messages(part):
    """The conversation that the corpus's seeing model has learnt, around this image part."""
    opening, question = case(SEER).entry["messages"]
    return [opening, question | {"content": [part, *question["content"][1:]]}]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path)
        with contextlib.suppress(OSError):
            if callable(page):
                page(self)
                return
            self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host(tls=None):
    """Its `pages` map a path to a body, a URL to redirect to, or a function of the handler."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.pages, host.requests, host.closing = {}, [], threading.Event()
        host.name = f"127.0.0.1:{host.server_port}"
        host.url = f"http{'s' * bool(tls)}://{host.name}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
