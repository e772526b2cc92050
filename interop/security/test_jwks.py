"""Key sets as issuers really write them."""

import base64
import json
import subprocess
import time

import pytest
from temporalio.client import Client

from helpers import servers

pytestmark = pytest.mark.outlast_only("it is secured in another way")


def openssl(*words, text=b""):
    return subprocess.run(["openssl", *map(str, words)], input=text, capture_output=True, check=True).stdout


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Signer:
    def __init__(self, path, bits=2048):
        self.path = path
        openssl("genrsa", "-out", path, bits)
        self.modulus = bytes.fromhex(openssl("rsa", "-in", path, "-noout", "-modulus").decode().split("=")[1])

    def token(self, key_id):
        claims = {
            "iss": "i",
            "aud": "a",
            "sub": "ada",
            "exp": time.time() + 600,
            "permissions": ["default:read"],
        }
        text = ".".join(
            base64url(json.dumps(it).encode()) for it in ({"alg": "RS256", "kid": key_id}, claims)
        )
        return f"{text}.{base64url(openssl('dgst', '-sha256', '-sign', self.path, text=text.encode()))}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_number_is_read_however_it_is_written(tmp_path, encoding):
    signer = Signer(tmp_path / "rsa.key")
    spellings = {
        "by the book": {"n": base64url(signer.modulus)},
        "with a sign": {"n": base64url(b"\0" + signer.modulus), "e": base64url(b"\0\1\0\1")},
        "padded": {"n": base64.urlsafe_b64encode(signer.modulus).decode()},
        "plain Base64": {"n": base64.b64encode(b"\0" + signer.modulus).decode()},
    }
    usable = [{"kty": "RSA", "kid": name, "e": "AQAB", **fields} for name, fields in spellings.items()]
    unusable = {
        "1024 bits": {
            "kty": "RSA",
            "n": base64url(Signer(tmp_path / "short.key", 1024).modulus),
            "e": "AQAB",
        },
        "not Base64": {"kty": "RSA", "n": "!", "e": "AQAB"},
        "P-521": {"kty": "EC", "crv": "P-521", "x": "AQ", "y": "AQ"},
        "shared secret": {"kty": "oct", "k": "aHVudGVyMg"},
    }
    keys = [{"kid": f"bad-{number}", **key} for number, key in enumerate(unusable.values())] + usable
    (tmp_path / "jwks.json").write_text(json.dumps({"keys": keys}), encoding=encoding)
    settings = {"auth.jwks": str(tmp_path / "jwks.json"), "auth.issuer": "i", "auth.audience": "a"}
    server = servers.outlast(tmp_path, settings)
    server._answers = lambda: "is ready" in server.log.read_text()
    with server:
        for name in spellings:
            client = await Client.connect(server.address, api_key=signer.token(name), tls=False)
            assert (await client.count_workflows()).count == 0

    complaints = [line for line in server.log.read_text().splitlines() if "cannot be used" in line]
    for number, (cause, line) in enumerate(zip(unusable, complaints, strict=True)):
        assert f"bad-{number}" in line and cause in line and "aHVudGVyMg" not in line
