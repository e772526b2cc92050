"""Archival with a role's credentials, against a stand-in for Amazon on loopback.

Without keys, the server asks a metadata address. So every server here gets its environment from `Amazon.env`,
which points each such address at the stand-in.
"""

import json
import re
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from helpers import servers
from helpers.archives import archived_hand, archiving_server
from helpers.by_hand import Hand, finish
from helpers.support import PATIENCE_S, eventually

pytestmark = pytest.mark.outlast_only("its development server has no archive")

ROLES = "/latest/meta-data/iam/security-credentials/"


class Amazon:
    """Gives out credentials that are about to expire, and notes which of them sign each upload."""

    def __init__(self, folder):
        self.folder, self.generation, self.uploads = folder, 1, []
        (folder / "token").write_text("proof")
        subprocess.run([servers.OUTLAST, "secure", folder / "tls"], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "tls/server.pem", folder / "tls/server.key")
        self.plain, self.secure = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.secure.socket = context.wrap_socket(self.secure.socket, server_side=True)
        for server in (self.plain, self.secure):
            server.amazon = self
            threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self.plain.server_port}"

    def env(self, **more):
        assert "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI" not in more, "its host cannot be changed"
        return more | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_STS": f"https://127.0.0.1:{self.secure.server_port}/sts",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{self.url}/",
            "AWS_METADATA_ENDPOINT": f"{self.url}/outranked",
            "SSL_CERT_FILE": str(self.folder / "tls/ca.pem"),
        }

    def credentials(self, source):
        name, expiry = f"{source}-{self.generation}", datetime.now(UTC) + timedelta(minutes=1)
        return {"AccessKeyId": name, "SecretAccessKey": "s", "Token": name, "Expiration": expiry.isoformat()}

    def answer(self, url, headers):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        if path == "/latest/api/token":
            return "session"
        if path.startswith(ROLES) and headers["X-aws-ec2-metadata-token"] == "session":
            return "archivist" if path == ROLES else json.dumps(self.credentials("instance"))
        if path == "/container" and headers["Authorization"] == "proof":
            return json.dumps(self.credentials("container"))
        if path == "/sts" and query["WebIdentityToken"] == ["proof"]:
            fields = self.credentials("web")
            fields["SessionToken"] = fields.pop("Token")
            xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
            for name in (
                "Credentials",
                "AssumeRoleWithWebIdentityResult",
                "AssumeRoleWithWebIdentityResponse",
            ):
                xml = f"<{name}>{xml}</{name}>"
            return xml
        if path.startswith("/old/"):
            signer = re.search("Credential=([^/]+)", headers["Authorization"])[1]
            self.uploads.append((path, signer, headers["x-amz-security-token"]))
            return ""
        return None

    def signers_of(self, run_id):
        return {(signer, token) for path, signer, token in self.uploads if run_id in path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        text = self.server.amazon.answer(self.path, self.headers)
        self.send_response(404 if text is None else 200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(text or "")))
        self.end_headers()
        self.wfile.write((text or "").encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def amazon(tmp_path):
    amazon = Amazon(tmp_path)
    yield amazon
    for server in (amazon.plain, amazon.secure):
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("source", ["instance", "container", "web"])
async def test_a_roles_credentials_are_used_and_renewed(tmp_path, amazon, source):
    token = str(tmp_path / "token")
    variables = {
        # Compose and Helm leave variables empty that were not given.
        "instance": {
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_EC2_METADATA_DISABLED": "false",
        },
        "container": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{amazon.url}/container",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
        },
        "web": {"AWS_ROLE_ARN": "arn:aws:iam::1:role/archivist", "AWS_WEB_IDENTITY_TOKEN_FILE": token},
    }
    with archiving_server(tmp_path, "s3://old", **amazon.env(**variables[source])) as server:
        first = await archived_hand(server)
        for amazon.generation in (1, 2):
            hand = Hand(first.client, f"order-{amazon.generation}", first.namespace)
            run_id, name = await hand.begin(finish()), f"{source}-{amazon.generation}"
            await eventually(hand.is_gone)
            assert amazon.signers_of(run_id) == {(name, name)}


@pytest.mark.parametrize(
    "variable, value, words",
    [
        ("AWS_ACCESS_KEY_ID", "archivist", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_ROLE_ARN", "arn:aws:iam::1:role/archivist", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "{url}/container", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        ("AWS_PROFILE", "archivist", "AWS_PROFILE"),
        ("AWS_EC2_METADATA_DISABLED", "true", "AWS_ACCESS_KEY_ID"),
        ("AWS_ACCESS_KEY_ID", "", "AWS_EC2_METADATA_DISABLED=false"),
    ],
)
def test_credentials_that_cannot_be_used_stop_the_server(tmp_path, amazon, variable, value, words):
    server = archiving_server(tmp_path, "s3://old", **amazon.env(**{variable: value.format(url=amazon.url)}))
    ended = subprocess.run(server.argv, env=server.env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert ended.returncode != 0 and words in ended.stderr
