"""`outlast import` of history files."""

import base64
import json
import re

import pytest
from temporalio.client import Client

import servers
from support import refused, worker
from workflows import Notebook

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
}


async def load(server, name, path, *flags, status=0):
    return await servers.run_outlast(
        "import", path, "--to", server.address, "-n", name, *flags, status=status
    )


@pytest.mark.parametrize("form", FORMS)
async def test_each_form_gives_the_same_history(server, name, saved, tmp_path, form):
    path = tmp_path / "history.json"
    path.write_bytes(FORMS[form](*saved).encode())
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
        (lambda text: text.replace('"signalName"', '"sygnal"'), r'event \d, .* unknown field "sygnal"'),
        (lambda text: text.encode("utf-16"), "UTF-8"),
    ],
)
async def test_a_damaged_file_is_named_with_the_place(server, name, saved, tmp_path, damage, cause):
    path, content = tmp_path / "damaged.json", damage(saved[1])
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    await server.cli("operator namespace create", namespace=name)
    printed = await load(server, name, path, status=1)
    assert "damaged.json" in printed and re.search(cause, printed), printed
    assert (await (await Client.connect(server.address, namespace=name)).count_workflows()).count == 0
