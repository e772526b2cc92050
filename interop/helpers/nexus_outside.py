"""An HTTP server on loopback that stands for a Nexus handler outside the cluster."""

import asyncio
import queue
import threading
from collections import namedtuple
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import servers
from helpers.support import PATIENCE_S

Heard = namedtuple("Heard", "path headers body")
JSON = {"content-type": "application/json"}


class Web(ThreadingHTTPServer):
    """Gives its `answers` in turn, and then 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answering)
        self.url, self.heard, self.answers = f"http://127.0.0.1:{self.server_port}", queue.Queue(), []

    async def next(self):
        return await asyncio.to_thread(self.heard.get, timeout=PATIENCE_S)


class Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, headers, text = self.server.answers.pop(0) if self.server.answers else (503, {}, "")
        self.server.heard.put(Heard(self.path, self.headers, body))
        self.send_response(status)
        for name, value in {**headers, "content-length": len(text)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST


def serve():
    with Web() as web:
        threading.Thread(target=web.serve_forever, args=[0.02]).start()
        yield web
        web.shutdown()


def allowing(folder, urls):
    server = servers.outlast(folder, {"nexus_allowed_urls": urls})
    server.argv += ["--set", f"nexus_callback_url=http://{server.http_address}/nexus/callback"]
    return server


def call_back(server, token, state, body, **more):
    link = HTTPConnection(server.http_address)
    headers = JSON | {"temporal-callback-token": token, "nexus-operation-state": state} | more
    link.request("POST", "/nexus/callback", body, headers)
    return link.getresponse().status
