"""A server with TLS and API keys, and the ways to call it."""

import os
import ssl
from contextlib import contextmanager
from pathlib import Path

from temporalio.client import Client, TLSConfig
from temporalio.service import RPCError, RPCStatusCode

from helpers import servers
from helpers.commands import run


class Secured:
    def __init__(self, server, folder):
        self.server, self.folder, self.admin = server, folder, (folder / "admin.api-key").read_text()
        self.env = {
            "TEMPORAL_ADDRESS": server.address,
            "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(folder / "ca.pem"),
            "TEMPORAL_CONFIG_FILE": os.devnull,
        }

    def outlast(self, line, status=0):
        env = self.env | {"TEMPORAL_API_KEY": self.admin}
        return run(servers.OUTLAST, *line.split(), env=env, status=status).strip()

    def temporal(self, line, status=0):
        return run("temporal", *line.split(), env=self.env, status=status)

    def files(self, name, folder=None):
        return [(folder or self.folder) / f"client-{name}.{kind}" for kind in ("pem", "key")]

    async def client(self, key=None, files=(None, None), lazy=False):
        certificate, private = (file and file.read_bytes() for file in files)
        ca = (self.folder / "ca.pem").read_bytes()
        tls = TLSConfig(server_root_ca_cert=ca, client_cert=certificate, client_private_key=private)
        return await Client.connect(self.server.address, tls=tls, api_key=key, lazy=lazy)

    async def get(self, path, files=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        if files:
            context.load_cert_chain(*files)
        return (await self.server.fetch(path, tls=context))[0]


@contextmanager
def secured(tmp_path, **settings):
    folder = tmp_path / "secrets"
    run(servers.OUTLAST, "secure", folder, "--client", "billing", "--client", "stranger")
    server = servers.outlast(tmp_path, {"secure": str(folder), **settings})
    server._answers = lambda: "is ready" in server.log.read_text()
    with server:
        yield Secured(server, folder)


async def refusal(site: Secured, key: str | None, files=(None, None)) -> str:
    """Why the server refuses the caller, or nothing if it lets the caller in."""
    client = await site.client(key, files, lazy=True)
    try:
        await client.count_workflows()
    except RPCError as error:
        assert error.status == RPCStatusCode.UNAUTHENTICATED, error.message
        return error.message
    except RuntimeError as error:
        assert "Unauthenticated" in str(error)
        return str(error)
    return ""


def start(site: Secured) -> None:
    site.server.log.write_text("")
    site.server.start()


@contextmanager
def serve(folder: Path, secrets: Path, url: str = "", **settings):
    folder.mkdir(exist_ok=True)
    server = servers.outlast(folder, {"secure": str(secrets), **settings}, url)
    server._answers = lambda: "is ready" in server.log.read_text()
    with server:
        yield Secured(server, secrets)


def replace_first_key(site: Secured) -> None:
    site.server.kill()
    (site.folder / "admin.sha256").unlink()
    run(servers.OUTLAST, "secure", site.folder)
    site.admin = (site.folder / "admin.api-key").read_text()
    start(site)
