"""Archival to a folder, and to a bucket of SeaweedFS on loopback."""

import asyncio
import json
import socket
import subprocess
import urllib.request
from functools import partial

import pytest
from temporalio.client import Client

from helpers.archives import PLAIN_ENV, archived_hand, archiving_server
from helpers.by_hand import Hand, command, finish, payloads
from helpers.ports import free_port
from helpers.support import eventually, refused

pytestmark = pytest.mark.outlast_only("its development server has no archive")

KEYS = {"AWS_ACCESS_KEY_ID": "archivist", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}


@pytest.fixture(scope="module")
async def s3_url(tmp_path_factory):
    """The address of a server that has the bucket `old`, and that checks signatures."""
    folder = tmp_path_factory.mktemp("s3")
    # Left to itself, each part would take its port plus 10000 for gRPC.
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    port = {name: free_port() for name in names}
    argv = ["weed", "server", "-s3", "-ip=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    argv += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-master.volumeSizeLimitMB=64"]
    argv += ["-volume.max=32", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    argv += [f"-{name}={number}" for name, number in port.items()]

    async def has_bucket():
        assert weed.poll() is None, (folder / "log").read_text()[-2000:]
        url = f"http://127.0.0.1:{port['filer.port']}/buckets/old/ready?collection=old"
        request = urllib.request.Request(url, bytes(100_000), method="PUT")
        try:
            socket.create_connection(("127.0.0.1", port["s3.port"])).close()
            # After its first write it warms up for 15 seconds, which should not try a test's patience.
            for _ in range(2):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()
        except OSError:
            return False
        return True

    with (folder / "log").open("w") as log:
        weed = subprocess.Popen(argv, cwd=folder, env=PLAIN_ENV | KEYS, stdout=log, stderr=log)
    try:
        await eventually(has_bucket)
        yield f"http://127.0.0.1:{port['s3.port']}"
    finally:
        weed.kill()
        weed.wait()


@pytest.fixture(params=["folder", "bucket"])
def archive(request, tmp_path):
    """A running server that may archive."""
    root, env = f"file://{tmp_path}/archive", {}
    if request.param == "bucket":
        root, env = "s3://old/outlast", KEYS | {"AWS_ENDPOINT_URL": request.getfixturevalue("s3_url")}
    with archiving_server(tmp_path, root, **env) as server:
        yield server


async def test_a_history_is_read_from_the_archive_once_its_run_is_gone(archive):
    hand = await archived_hand(archive, "../é ?#%/order")
    # Enough for an upload in parts, and for several pages.
    markers = [command("record_marker", marker_name="m", details={"d": payloads("x" * 20_000)})] * 150
    run_id = await hand.begin(*markers)
    await hand.signal("more")
    await hand.decide(*markers)
    await hand.signal("end")
    task = await hand.poll()
    before = await hand.history()
    await hand.complete(task, finish("paid"))
    await eventually(hand.is_gone)
    archive.restart()

    after = await hand.history(run_id)
    assert (after[: len(before)], len(after)) == (before, len(before) + 2)
    read = partial(hand.call, "get_workflow_execution_history", execution=hand.execution | {"run_id": run_id})
    ending = await read(history_event_filter_type="HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT")
    assert ending.archived and list(ending.history.events) == after[-1:]
    with refused("NOT_FOUND"):
        await read(skip_archival=True)
    shown = await archive.cli(f"workflow show -r {run_id} -w", hand.id, namespace=hand.namespace)
    assert "WorkflowExecutionCompleted" in shown

    for stranger in (
        Hand(hand.client, "other", hand.namespace),
        await archived_hand(archive, hand.id, "other"),
    ):
        with refused("NOT_FOUND"):
            await stranger.history(run_id)


async def test_a_run_outlives_its_retention_until_it_is_archived(tmp_path, s3_url):
    env = KEYS | {"AWS_ENDPOINT_URL": s3_url}
    with archiving_server(tmp_path, "s3://old", **env | {"AWS_SECRET_ACCESS_KEY": "wrong"}) as server:
        hand = await archived_hand(server)
        witness = await Hand(hand.client, "order", "unarchived").register(retention_s=2)
        run_id = await hand.begin(finish())
        await witness.begin(finish())
        await eventually(witness.is_gone)
        await eventually(lambda: asyncio.to_thread(server.log.read_text), lambda log: "cannot archive" in log)
        assert not await hand.is_gone()

        server.env = PLAIN_ENV | env
        server.restart()
        await eventually(hand.is_gone)
        assert (await hand.kinds(run_id))[-1] == "WorkflowExecutionCompleted"


async def test_a_namespace_archives_only_under_a_root_and_never_moves(tmp_path):
    with archiving_server(tmp_path, f"file://{tmp_path}/archive") as server:
        update = "operator namespace update --history-archival-state enabled --history-uri"
        for outside in "archive2", "archive/../up", "outlast.db":
            assert "archival URI" in await server.cli(update, f"file://{tmp_path}/{outside}", status=1)
        await server.cli(update, f"file://{tmp_path}/archive/team")
        assert "cannot be changed" in await server.cli(update, f"file://{tmp_path}/archive", status=1)

        run_id = await Hand(await Client.connect(server.address), "order").begin(finish())
        await eventually(lambda: asyncio.to_thread(list, tmp_path.glob(f"archive/team/**/{run_id}_*.pb")))
        assert (tmp_path / "archive").stat().st_mode & 0o777 == 0o700


async def test_the_archived_list_answers_queries_a_page_at_a_time(archive):
    async def listed(query="", page_size=0):
        runs, token = [], b""
        while True:
            fields = {"query": query, "page_size": page_size, "next_page_token": token}
            page = await first.call("list_archived_workflow_executions", **fields)
            assert not page_size or len(page.executions) <= page_size
            runs += page.executions
            if not (token := page.next_page_token):
                return runs

    async def found(query="", page_size=0):
        return [int(run.execution.workflow_id) for run in await listed(query, page_size)]

    first = await archived_hand(archive, "0")
    assert await found() == []
    for number in range(20):
        hand = Hand(first.client, str(number), first.namespace)
        await hand.start(memo={"fields": {"n": payloads(number).payloads[0]}})
        await (hand.terminate() if number % 5 == 0 else hand.decide(finish()))
    await eventually(lambda: first.call("count_workflow_executions"), lambda it: it.count == 0)

    assert await found() == await found(page_size=3) == [*reversed(range(20))]
    assert await found("ExecutionStatus = 'Terminated'", page_size=1) == [15, 10, 5, 0]
    assert await found("WorkflowId IN ('3', '12', 'none')") == [12, 3]
    assert await found("WorkflowId = '3' OR WorkflowId STARTS_WITH '2'") == [3, 2]
    assert await found("WorkflowId STARTS_WITH '1' AND WorkflowId != '1'") == [*reversed(range(10, 20))]
    [seventh], [ninth] = await listed("WorkflowId = '7'"), await listed("WorkflowId = '9'")
    assert seventh.memo.fields["n"].data == b"7"
    early, late = (run.close_time.ToJsonString() for run in (seventh, ninth))
    assert await found(f"CloseTime BETWEEN '{early}' AND '{late}'", page_size=2) == [9, 8, 7]
    assert await found(f"CloseTime > '{early}' AND CloseTime < '{late}'") == [8]
    assert await found(f"CloseTime != '{early}' AND CloseTime <= '{late}' AND StartTime > '2001-01-01'") == [
        *(9, 8),
        *reversed(range(7)),
    ]
    with refused("INVALID_ARGUMENT"):
        await found("WorkflowTyp = 'a'")
    printed = await archive.cli("workflow list --archived --page-size 7 -o json", namespace=first.namespace)
    assert len(json.loads(printed)) == 20


async def test_a_rare_run_is_found_among_many_folders(tmp_path):
    with archiving_server(tmp_path, f"file://{tmp_path}/archive") as server:
        hand = await archived_hand(server)
        await hand.begin(finish())
        await eventually(hand.is_gone)
        [folder] = tmp_path.glob("archive/*/visibility")
        for day in range(3000, 3120):
            (folder / f"{day}-01-01/0000").mkdir(parents=True)
            (folder / f"{day}-01-01/.DS_Store").touch()
        page = await hand.call("list_archived_workflow_executions")
        assert not page.executions and page.next_page_token
        assert "order" in await server.cli("workflow list --archived", namespace=hand.namespace)
