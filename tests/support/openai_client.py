"""The real `openai` client, pointed at a server or at a model in this process."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai

from halfbyte import LLM
from halfbyte.api.json_text import to_json
from halfbyte.api.openai.replies import ChatTranslator
from halfbyte.api.protocol import ServedModel
from halfbyte.llm import request_path
from halfbyte.options import Limits


def client_at(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@contextlib.contextmanager
def chat_client(folder):
    """A client of the chat route alone, served by this process, since a server is slow to start."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = json.loads(self.rfile.read(int(self.headers["content-length"])))
            translator = ChatTranslator(ServedModel(frontend, Limits(), ("tiny",), "tiny"), data)
            outputs = list(local.run([translator.prepare()]))
            if translator.streams:
                text = "".join(map(translator.stream, outputs)) + translator.end_stream(None)
            else:
                text = to_json(translator.whole())
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

    with LLM(folder, threads=1) as llm, HTTPServer(("127.0.0.1", 0), Handler) as server:
        frontend, local = request_path(llm)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with client_at(f"http://127.0.0.1:{server.server_port}") as client:
                yield client
        finally:
            server.shutdown()
