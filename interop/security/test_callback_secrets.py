"""A callback's token would end its Nexus operation, so a caller that may only read sees it nowhere."""

import asyncio
import ssl
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, finish
from helpers.nexus_by_hand import Nexus
from helpers.security import secured
from helpers.support import eventually

pytestmark = pytest.mark.outlast_only("it shows the tokens")

TOKEN = "temporal-callback-token"


async def get(site, key, path):
    trust = HTTPSHandler(context=ssl.create_default_context(cafile=site.folder / "ca.pem"))
    request = Request(f"https://{site.server.http_address}{path}", headers={"Authorization": f"Bearer {key}"})
    response = await asyncio.to_thread(build_opener(ProxyHandler({}), trust).open, request)
    with response:
        return response.read().decode()


@pytest.fixture
async def hook():
    """The URL of a server that takes any callback."""

    async def take(reader, writer):
        await reader.readuntil(b'"paid"')
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(take, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/hook"


async def test_a_reader_sees_no_callback_token(tmp_path, hook):
    settings = {
        "archive_roots": f"file://{tmp_path}/archive",
        "limits.retention_seconds_min": 1,
        "nexus_allowed_urls": hook,
    }
    with secured(tmp_path, **settings) as it:
        admin = await it.client(it.admin)
        nexus = Nexus(admin, "till")
        handler = nexus.handler = Hand(admin, "charge", "till", queue=nexus.name)
        await handler.register(retention_s=1, history_archival_state="ARCHIVAL_STATE_ENABLED")
        await nexus.open()
        task = await nexus.begin()
        token = task.request.start_operation.callback_header[TOKEN]
        outside = {"nexus": {"url": f"{hook}?signature=hunter2", "header": {"Authorization": "hunter2"}}}
        started = await handler.start(
            completion_callbacks=[outside],
            workflow_id_conflict_policy="WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING",
            on_conflict_options={"attach_request_id": True, "attach_completion_callbacks": True},
        )

        async def views(key):
            hand, api = (
                Hand(await it.client(key), "charge", "till"),
                "/api/v1/namespaces/till/workflows/charge",
            )
            reverse = await hand.call("get_workflow_execution_history_reverse", execution=hand.execution)
            pages = [await get(it, key, api + part) for part in ("", "/history", "/history-reverse")]
            return [*map(str, [await hand.history(), reverse, await hand.describe()]), *pages]

        # Writing in another namespace is no reason to see the tokens of this one.
        reader = it.outlast("access add reader till:read default:write")
        writer = it.outlast("access add writer till:write")
        assert all(token in view and "hunter2" in view for view in await views(writer))
        for view in await views(reader):
            assert token not in view and "hunter2" not in view
            assert TOKEN in view and "ticket" in view and hook.replace("/hook", "/***") in view

        for page in ("workflow", "history", "events", "history.json"):
            shown = await get(it, reader, f"/ui/till/{page}?id=charge&events=1")
            assert token not in shown and "hunter2" not in shown
        assert token in await get(it, writer, "/ui/till/history.json?id=charge")

        await handler.decide(finish("paid"))
        await nexus.caller.event("NexusOperationCompleted")
        await eventually(handler.is_gone)
        archived = [
            await Hand(await it.client(key), "charge", "till").history(started.run_id)
            for key in (writer, reader)
        ]
        assert [token in str(events) for events in archived] == [True, False]
        assert len(archived[0]) == len(archived[1])


async def test_an_import_takes_no_mask_for_a_token(tmp_path, server, name, hook):
    callback = {"nexus": {"url": f"{hook}?signature=hunter2", "header": {"token": "hunter2"}}}
    with secured(tmp_path, nexus_allowed_urls=hook) as it:
        admin = await it.client(it.admin)
        first, later = await Hand(admin, "first", name).register(86400), Hand(admin, "later", name)
        await first.start(completion_callbacks=[callback])
        await later.start()
        await later.start(
            completion_callbacks=[callback],
            workflow_id_conflict_policy="WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING",
            on_conflict_options={"attach_request_id": True, "attach_completion_callbacks": True},
        )
        await eventually(lambda: first.call("count_workflow_executions"), lambda found: found.count == 2)
        reader = it.outlast("access add reader temporal-system:read")
        mover = it.outlast(f"access add mover temporal-system:read {name}:worker")
        target = ["import", "--to", server.address, "-n", name]
        source = ["--from", it.server.address, "--from-tls-ca-path", it.folder / "ca.pem", "--from-api-key"]

        assert (await servers.run_outlast(*target, *source, reader, status=1)).count("`worker` too") == 2
        saved = tmp_path / "first.json"
        saved.write_text(await get(it, reader, f"/api/v1/namespaces/{name}/workflows/first/history"))
        assert "hidden from the reader" in await servers.run_outlast(*target, saved, "--cut-over", status=1)
        await servers.run_outlast(*target, saved, "-w", "examined")

        printed = await servers.run_outlast(*target, *source, mover)
        assert "its callback to http://127.0.0.1" in printed and "hunter2" not in printed
    client = await Client.connect(server.address)
    for id in ("first", "later"):
        history = str(await Hand(client, id, name).history())
        assert history.count("hunter2") == 2 and "***" not in history
