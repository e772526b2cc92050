"""A secured server, as the `temporal` CLI, the Python SDK and an HTTP client meet it."""

import asyncio
import hashlib
import json
import ssl

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand
from helpers.clusters import Cluster
from helpers.commands import run
from helpers.security import secured
from helpers.support import eventually, refused, worker
from helpers.workflows import Echo

pytestmark = pytest.mark.outlast_only("it is secured in another way")


async def test_api_keys_and_the_log(tmp_path):
    with secured(tmp_path, log_format="json", log_level="trace") as it:
        writer, doer = (
            it.outlast("access add shop default:write"),
            it.outlast("access add fleet default:worker"),
        )
        client, fleet = await it.client(writer), await it.client(doer)
        async with worker(fleet, "q", Echo):
            assert await client.execute_workflow(Echo.run, "card 4242", id="a", task_queue="q") == "card 4242"
        with refused("PERMISSION_DENIED", "key:fleet lacks the permission default:write"):
            await fleet.get_workflow_handle("a").terminate()
        assert "card 4242" in it.temporal(f"workflow result -w a --api-key {writer}")
        it.temporal(f"operator search-attribute create --name Shop --type Keyword --api-key {it.admin}")
        assert "API key" in it.temporal("workflow list", status=1)
        assert "no cap" in it.outlast("queue show q")
        assert "exists already" in it.outlast("access add shop default:read", status=1)
        assert "NAMESPACE:ROLE" in it.outlast("access add typo default:wrte", status=1)

        assert it.outlast("access revoke shop").split()[4:] == [
            *("admin", "key", "temporal-system:admin", "active"),
            *("fleet", "key", "default:worker", "active"),
        ]
        with refused("UNAUTHENTICATED", "revoked"):
            await client.count_workflows()

    log = it.server.log.read_text()
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    fields = ("message", "caller", "method", "namespace", "subject")
    audit = [tuple(line[field] for field in fields) for line in lines if line["target"] == "audit"]
    assert ("denied", "key:fleet", "TerminateWorkflowExecution", "default", "a") in audit
    assert ("allowed", "key:admin", "AddSearchAttributes", "default", "") in audit
    assert ("allowed", "key:admin", "Credentials", "", "shop") in audit
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("outlast.db*"))
    assert not [key for key in (it.admin, writer, doer) if key in log or key.encode() in stored]
    assert "card 4242" not in log
    assert {file.stat().st_mode & 0o777 for file in it.folder.iterdir()} == {0o600}


async def test_every_node_sees_a_key_and_its_revocation_at_once(tmp_path, postgres):
    settings = {"auth.admin_sha256": hashlib.sha256(b"first").hexdigest(), "lease_seconds": 30}
    roles = ["frontend", "frontend", "history,matching"]
    with Cluster(tmp_path, postgres.fresh(), roles, settings) as cluster:
        one, other = (node.address for node in cluster.nodes[:2])
        as_admin = ["--address", one, "--api-key", "first", "--tls=false"]
        key = run(servers.OUTLAST, "access", "add", "shop", "default:write", *as_admin).strip()
        client = await Client.connect(other, api_key=key, tls=False)
        async with worker(client, "q", Echo):
            assert await client.execute_workflow(Echo.run, "far", id="a", task_queue="q") == "far"

        hand = Hand(client, "b")
        poll = asyncio.create_task(hand.poll())

        async def pollers():
            return (await hand.call("describe_task_queue", task_queue=hand.queue)).pollers

        await eventually(pollers)
        run(servers.OUTLAST, "access", "revoke", "shop", *as_admin)
        with refused("UNAUTHENTICATED"):
            await client.count_workflows()
        with refused("UNAUTHENTICATED"):
            await poll
        run(servers.OUTLAST, "access", "revoke", "admin", *as_admin)
        with pytest.raises(RuntimeError, match="revoked"):
            await Client.connect(other, api_key="first", tls=False)


async def test_mutual_tls(tmp_path):
    run(servers.OUTLAST, "secure", tmp_path / "foreign", "--client", "billing")
    with secured(tmp_path, **{"tls.require_client_certificate": True}) as it:
        billing, workflows = it.files("billing"), "/api/v1/namespaces/default/workflows"
        flags = "--tls-cert-path {} --tls-key-path {}".format(*billing)
        it.outlast(f"access add billing default:write --certificate {flags}")
        client = await it.client(files=billing)
        async with worker(client, "q", Echo):
            line = f'workflow execute -w a -t q --type Echo -i "mutual" {flags}'
            assert "mutual" in await asyncio.to_thread(it.temporal, line)
        assert [await it.get(workflows, billing), await it.get("/metrics", billing)] == [200, 403]
        assert await it.get(workflows, it.files("stranger")) == 401
        for files in (None, it.files("billing", tmp_path / "foreign")):
            with pytest.raises(OSError):
                await it.get("/health", files)
            with pytest.raises(RuntimeError):
                await it.client(it.admin, files or (None, None))
        it.outlast(f"access revoke billing {flags}")
        with refused("UNAUTHENTICATED", "billing"):
            await client.count_workflows()


async def test_new_certificates_need_no_restart(tmp_path):
    with secured(tmp_path) as it:

        async def served():
            host, port = it.server.http_address.split(":")
            return ssl.get_server_certificate((host, int(port)))

        first, client = await served(), await it.client(it.admin)
        (it.folder / "server.key").write_text("half written")

        async def complaint():
            return await served() == first and "holds no private key" in it.server.log.read_text()

        await eventually(complaint)
        assert run(servers.OUTLAST, "secure", it.folder, "--host", "outlast.test").count("Made") == 2
        second = (it.folder / "server.pem").read_text()
        await eventually(served, lambda text: text.split() == second.split())
        assert "no cap" in it.outlast("queue show q --tls-server-name outlast.test")
        assert (await client.count_workflows()).count == 0


async def test_pem_files_as_windows_saves_them(tmp_path):
    folder = tmp_path / "secrets"
    run(servers.OUTLAST, "secure", folder)
    for name in ("ca.pem", "server.pem", "server.key", "admin.sha256"):
        (folder / name).write_text((folder / name).read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    with secured(tmp_path) as it:
        assert "admin" in it.outlast("access list")


@pytest.mark.parametrize(
    "settings, words",
    [
        ("secure=nowhere", "nowhere/ca.pem"),
        ("tls.key=s/server.key", "must be set together"),
        ("secure=s tls.key=s/ca.key", "cannot use"),
        ("secure=s tls.client_ca=s/ca.key", "holds no certificate"),
        ("tls.require_client_certificate=true", "needs tls.client_ca"),
        ("auth.admin_sha256=outlast_the_key_itself", "not 64 hex digits"),
        ("auth.jwks=keys.json", "must be set together"),
        ("auth.jwks=s/ca.pem auth.issuer=i auth.audience=a", "cannot use auth.jwks"),
        ("auth.jwks=ftp://127.0.0.1/keys auth.issuer=i auth.audience=a", "https://"),
        ("tls.certificate=s/server.pem tls.key=s/server.key listen=192.0.2.1:0", "outlast secure"),
        # No machine has this address, so the server gets as far as failing to bind it.
        ("secure=s listen=192.0.2.1:0", "cannot listen"),
    ],
)
def test_bad_settings_stop_the_server(tmp_path, monkeypatch, settings, words):
    monkeypatch.chdir(tmp_path)
    run(servers.OUTLAST, "secure", "s")
    flags = [f"--set={setting}" for setting in ["listen=127.0.0.1:0", "http_listen=", *settings.split()]]
    error = run(servers.OUTLAST, "serve", *flags, status=1)
    assert words in error and "the_key_itself" not in error
