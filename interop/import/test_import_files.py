"""`outlast import` of history files."""

import base64
import json
import re

import pytest
from temporalio.api.operatorservice.v1 import DeleteNamespaceRequest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, finish
from helpers.replication import Pair
from helpers.support import eventually, refused, worker
from helpers.workflows import Notebook

pytestmark = pytest.mark.outlast_only("nothing can be imported into it")


@pytest.fixture(scope="module")
async def saved(tmp_path_factory):
    """One open run on Temporal: its history, and that as the CLI and the HTTP API write it."""
    with servers.temporal(tmp_path_factory.mktemp("source")) as source:
        client = await Client.connect(source.address)
        async with worker(client, "q", Notebook):
            handle = await client.start_workflow(Notebook.run, id="ordér 7", task_queue="q")
            await handle.signal(Notebook.note, "ünï")
            await handle.execute_update(Notebook.add, "more")
        path = "/api/v1/namespaces/default/workflows/ord%C3%A9r%207/history"
        shorthand = json.loads((await source.fetch(path))[1])["history"]
        shown = await source.cli("workflow show -o json -w", handle.id)
        return await handle.fetch_history(), shown, shorthand


def old_spellings(text):
    def shorten(match):
        return '"' + match[2].title().replace("_", "") + '"'

    kinds = "EVENT_TYPE|TASK_QUEUE_KIND|CONTINUE_AS_NEW_INITIATOR"
    return re.sub(f'"({kinds})_([A-Z_]+)"', shorten, text)


def decoded(value):
    """As Temporal's web UI saves payloads when it is asked to decode them."""
    if isinstance(value, list):
        return [decoded(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "encoding" not in value.get("metadata", {}):
        return {name: decoded(each) for name, each in value.items()}
    metadata = {name: base64.b64decode(each).decode() for name, each in value["metadata"].items()}
    return {"metadata": metadata, "data": json.loads(base64.b64decode(value["data"]))}


FORMS = {
    "cli": lambda history, shown, _: shown,
    "sdk": lambda history, *_: history.to_json(),
    "old spellings": lambda history, shown, _: old_spellings(shown),
    "windows": lambda history, shown, _: "\ufeff" + shown.replace("\n", "\r\n"),
    "bare and newest first": lambda history, shown, _: json.dumps(json.loads(shown)["events"][::-1]),
    "decoded": lambda history, shown, _: json.dumps(decoded(json.loads(shown))),
    "values alone": lambda history, shown, shorthand: json.dumps(shorthand),
    "an answer of the API": lambda history, shown, shorthand: json.dumps(
        {"history": shorthand, "nextPageToken": None}
    ),
    "spaces in times": lambda history, shown, _: re.sub(r'("eventTime": "[\d-]+)T', r"\1 ", shown),
    "powershell": lambda history, shown, _: shown.encode("utf-16"),
    "retired and newer fields": lambda history, shown, _: shown.replace(
        '"startedEventId"', '"workerVersioningId": null, "novelty": {"a": [1]}, "startedEventId"'
    ),
}


async def load(server, name, path, *flags, status=0):
    return await servers.run_outlast(
        "import", path, "--to", server.address, "-n", name, *flags, status=status
    )


@pytest.mark.parametrize("form", FORMS)
async def test_each_form_gives_the_same_history(server, name, saved, tmp_path, form):
    path = tmp_path / "history.json"
    content = FORMS[form](*saved)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    for _ in range(2):
        await load(server, name, path)
    client = await Client.connect(server.address, namespace=name)
    assert (await client.get_workflow_handle("ordér 7").fetch_history()).events == saved[0].events


async def test_a_payload_needs_no_metadata(server, name, saved, tmp_path):
    events, path = json.loads(saved[1])["events"], tmp_path / "bare.json"
    events[0]["workflowExecutionStartedEventAttributes"]["header"] = {"fields": {"trace": {"data": "AAE="}}}
    path.write_text(json.dumps({"events": events}))
    await load(server, name, path)
    client = await Client.connect(server.address, namespace=name)
    first = (await client.get_workflow_handle("ordér 7").fetch_history()).events[0]
    assert first.workflow_execution_started_event_attributes.header.fields["trace"].data == b"\0\1"


async def test_it_can_be_queried_and_runs_only_when_told_to(server, name, saved, tmp_path):
    events = json.loads(saved[1])["events"]
    # Older servers leave it out.
    del events[0]["workflowExecutionStartedEventAttributes"]["workflowId"]
    path = tmp_path / "stuck.json"
    path.write_text(json.dumps({"events": events}))
    await load(server, name, path)
    client = await Client.connect(server.address, namespace=name)
    handle = client.get_workflow_handle("stuck")
    async with worker(client, "q", Notebook):
        assert await handle.query(Notebook.read) == ["ünï", "more"]
        with refused("FAILED_PRECONDITION"):
            await handle.signal(Notebook.close)
        await load(server, name, path, "--cut-over")
        await handle.signal(Notebook.close)
        assert await handle.result() == ["ünï", "more"]
    assert "stays as it is" in await load(server, name, path, status=1)


def begun(*later, **started):
    """The events of a run whose first task waits, as an older server writes them."""
    queue = {"name": "q", "kind": "Normal"}
    started |= {
        "workflowType": {"name": "Order"},
        "taskQueue": queue,
        "workflowTaskTimeout": "10s",
        "attempt": 1,
    }
    events = [
        {"eventType": "WorkflowExecutionStarted", "workflowExecutionStartedEventAttributes": started},
        {
            "eventType": "WorkflowTaskScheduled",
            "workflowTaskScheduledEventAttributes": {
                "taskQueue": queue,
                "startToCloseTimeout": "10s",
                "attempt": 1,
            },
        },
        *later,
    ]
    return [
        {"eventId": str(id), "eventTime": "2022-03-04T05:06:07Z", **it} for id, it in enumerate(events, 1)
    ]


@pytest.fixture
def load_events(server, name, tmp_path):
    """Imports them as the workflow `order`, and returns what that printed."""

    def load_events(events, *flags, status=0):
        (tmp_path / "order.json").write_text(json.dumps({"events": events}))
        return load(server, name, tmp_path / "order.json", *flags, status=status)

    return load_events


@pytest.fixture
def order(client, name):
    return Hand(client, "order", name, "q")


async def test_what_is_unknown_is_named_and_left_out(load_events, order):
    novelty = {"eventType": "MoonRose", "workerMayIgnore": True, "moonRoseEventAttributes": {"phase": 2}}
    printed = await load_events(begun(novelty, initiator="Moonlight", sygnal="x"), "--cut-over")
    for unknown in (
        "ContinueAsNewInitiator.Moonlight",
        "StartedEventAttributes.sygnal",
        "EventType.MoonRose",
    ):
        assert f"{unknown} is retired or newer" in printed
    await order.decide(finish())
    events = await order.history()
    assert (events[2].worker_may_ignore, events[2].event_type) == (True, 0)
    assert (await order.kinds())[-1] == "WorkflowExecutionCompleted"


@pytest.mark.parametrize("zero", ["0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z"])
async def test_a_zero_time_is_no_deadline(load_events, order, zero):
    await load_events(begun(workflowExecutionExpirationTime=zero), "--cut-over")
    assert not (await order.describe()).workflow_extended_info.HasField("execution_expiration_time")
    await order.decide(finish())
    assert (await order.kinds())[-1] == "WorkflowExecutionCompleted"


@pytest.mark.parametrize("cron", ["0 9,17, * * *", "CRON_TZ=Local 0 9 * * *"])
async def test_a_cron_that_temporal_took_goes_on(load_events, order, cron):
    await load_events(begun(cronSchedule=cron), "--cut-over")
    await order.decide(finish())
    successor = (await order.history())[0].workflow_execution_started_event_attributes
    assert successor.continued_execution_run_id and successor.cron_schedule == cron
    assert 0 < successor.first_workflow_task_backoff.ToNanoseconds() <= 25 * 3600e9


async def test_custom_search_attributes_can_be_queried(load_events, order):
    def attribute(value, **metadata):
        metadata = {name: base64.b64encode(text.encode()).decode() for name, text in metadata.items()}
        return {"metadata": metadata, "data": base64.b64encode(json.dumps(value).encode()).decode()}

    fields = {
        "Remark": attribute("two words", encoding="json/plain", type="Text"),
        # Older servers leave the type out.
        "Shop": attribute("north", encoding="json/plain"),
        "Total": attribute(12, encoding="json/plain"),
        "Odd": attribute({"a": 1}, encoding="json/plain"),
    }
    printed = await load_events(begun(searchAttributes={"indexedFields": fields}))
    query = "Remark = 'words' AND Shop = 'north' AND Total > 11"
    assert (await order.call("count_workflow_executions", query=query)).count == 1
    assert '"Shop", of type Keyword' in printed and '"Odd" has no type' in printed


async def test_a_file_that_has_run_does_not_run_again(load_events, order):
    await load_events(begun(), "--cut-over")
    await order.decide(finish())
    await order.call("delete_workflow_execution", workflow_execution=order.execution)
    await eventually(order.is_gone)
    assert "would run a second time" in await load_events(begun(), "--cut-over", status=1)
    assert await order.is_gone()

    # The record goes with its namespace.
    await order.client.operator_service.delete_namespace(DeleteNamespaceRequest(namespace=order.namespace))
    await load_events(begun(), "--cut-over")
    assert not await order.is_gone()


async def test_a_standby_knows_what_has_run(tmp_path_factory, tmp_path):
    (path := tmp_path / "order.json").write_text(json.dumps({"events": begun()}))
    sites = [servers.outlast(tmp_path_factory.mktemp(it), {"cluster_name": it}) for it in ("east", "west")]
    with sites[0] as east, sites[1] as west:
        client, _ = await Pair(east, west).join()
        await load(east, "default", path, "--cut-over")
        order = Hand(client, "order")
        await order.call("delete_workflow_execution", workflow_execution=order.execution)
        await east.cli("operator namespace update --active-cluster west")
        assert "would run a second time" in await load(west, "default", path, status=1)


def without(number):
    return lambda text: json.dumps([it for it in json.loads(text)["events"] if it["eventId"] != str(number)])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], r"EOF while parsing .* at line \d+ column"),
        (lambda text: "", "EOF while parsing"),
        (lambda text: '{"events": []}', "does not begin with"),
        (without(3), "event 4 stands where event 3 should"),
        (lambda text: text.replace('"eventId": "3"', '"eventId": "three"'), r"event 3, .* line \d+: eventId"),
        (lambda text: text.replace("TASK_STARTED", "TASK_BEGUN"), r"event \d, .* line \d+: eventType"),
        (lambda text: text.replace("TASK_STARTED", "TASK_FAILED"), r"event \d is of a type"),
        (lambda text: text.replace("KIND_NORMAL", "KIND_NORMAL."), r"event \d, .* enum value '\w+NORMAL\.'"),
        (lambda text: text.encode("latin-1"), "neither UTF-8 nor UTF-16"),
        (lambda text: json.dumps({"history": json.loads(text), "nextPageToken": "AAE="}), "only one page"),
        (lambda text: '{"workflows": []}', "no `events`"),
        (
            lambda text: text.replace('"attempt"', '"cronSchedule": "0 99 * * *", "attempt"', 1),
            "cron schedule .* cannot be read",
        ),
    ],
)
async def test_a_damaged_file_is_named_with_the_place(server, name, saved, tmp_path, damage, cause):
    path, content = tmp_path / "damaged.json", damage(saved[1])
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    await server.cli("operator namespace create", namespace=name)
    printed = await load(server, name, path, status=1)
    assert "damaged.json" in printed and re.search(cause, printed), printed
    assert (await (await Client.connect(server.address, namespace=name)).count_workflows()).count == 0
