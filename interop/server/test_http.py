"""Temporal's HTTP API: routes, parameters, the shorthand for payloads, and errors."""

import asyncio
import base64
import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from helpers.by_hand import Hand, values
from helpers.support import eventually, worker
from helpers.workflows import Notebook

NAMESPACE = "/api/v1/namespaces/default"


def b64(text):
    return base64.b64encode(text.encode()).decode()


NULL = {"metadata": {"encoding": b64("binary/null")}}
BINARY = {"metadata": {"encoding": b64("binary/plain")}, "data": "AAE="}


@pytest.fixture
def api(server):
    async def call(path, body=None, status=200, method=None):
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        code, answer = await server.fetch(
            path if path.startswith("/") else f"{NAMESPACE}/{path}", text, method
        )
        assert code == status, answer
        return json.loads(answer)

    return call


def launch(name, **fields):
    return {"workflowType": {"name": "Notebook"}, "task_queue": {"name": name}, **fields}


async def first_event(api, name, query=""):
    history = (await api(f"workflows/{name}/history{query}"))["history"]
    return history["events"][0]["workflowExecutionStartedEventAttributes"]


async def test_a_workflow_from_start_to_result(api, client, name):
    path = f"workflows/{name}"
    async with worker(client, name, Notebook):
        started = await api(path, launch(name, workflowId="unused", workflowIdReusePolicy="RejectDuplicate"))
        assert await api(f"{path}/signal/note", {"input": ["one"]}) == {}
        update = {"request": {"meta": {"updateId": "u"}, "input": {"args": ["two"]}}}
        assert (await api(f"{path}/update/add", update))["outcome"] == {"success": [2]}
        assert await api(f"{path}/query/read", "") == {"queryResult": [["one", "two"]]}
        await api(f"{path}/signal/close", "")
        end = await api(f"{path}/history?waitNewEvent=true&history_event_filter_type=2")
    assert end["history"]["events"][0]["workflowExecutionCompletedEventAttributes"]["result"] == [
        ["one", "two"]
    ]
    info = (await api(f"/namespaces/default/{path}?execution.runId={started['runId']}"))[
        "workflowExecutionInfo"
    ]
    assert (info["execution"]["workflowId"], info["status"]) == (name, "WORKFLOW_EXECUTION_STATUS_COMPLETED")
    query = quote(f"WorkflowId = '{name}'")
    counted = f"workflow-count?query={query}&_=1&namespace=default"
    assert await eventually(lambda: api(counted)) == {"count": "1"}


async def test_shorthand_is_read_and_written(api, name):
    proto = {"_protoMessageType": "shop.Order", "id": "7"}
    await api(
        f"workflows/{name}", launch(name, input=[1, None, {"a": [True]}, proto], memo={"fields": {"k": "v"}})
    )
    short = await first_event(api, name)
    assert (short["input"], short["memo"]) == ([1, NULL, {"a": [True]}, proto], {"fields": {"k": "v"}})
    long = (await first_event(api, name, "?noPayloadShorthand"))["input"]["payloads"]
    assert long[:2] == [{"metadata": {"encoding": b64("json/plain")}, "data": b64("1")}, NULL]
    metadata = {"encoding": b64("json/protobuf"), "messageType": b64("shop.Order")}
    assert long[3] == {"metadata": metadata, "data": b64('{"id":"7"}')}


@pytest.mark.parametrize(
    "given, shown",
    [
        ([], []),
        ({"payloads": [5]}, [5]),
        ([BINARY], {"payloads": [BINARY]}),
        (
            [{"metadata": {"encoding": "utf-8"}, "data": "x"}],
            [{"metadata": {"encoding": "utf-8"}, "data": "x"}],
        ),
    ],
)
async def test_payloads_in_other_forms(api, name, given, shown):
    await api(f"workflows/{name}", launch(name, input=given))
    assert (await first_event(api, name))["input"] == shown


async def test_pretty_and_paging(api, server, name):
    await api(f"workflows/{name}", launch(name))
    await api(f"workflows/{name}/terminate", {"reason": "done"})
    assert (await server.fetch(f"{NAMESPACE}/workflows/{name}?pretty"))[1].startswith(
        '{\n  "executionConfig": {\n'
    )
    ids, token = [], ""
    while token is not None:
        page = await api(f"workflows/{name}/history?maximumPageSize=1&nextPageToken={quote(token, safe='')}")
        ids += [event["eventId"] for event in page["history"].get("events", [])]
        token = page.get("nextPageToken")
    assert ids == ["1", "2", "3"]


async def test_errors_have_a_status_a_code_and_details(api, name):
    run_id = (await api(f"workflows/{name}", launch(name)))["runId"]
    again = await api(f"workflows/{name}", launch(name), 409)
    assert (again["code"], again["details"][0]["runId"]) == (6, run_id)
    kind = "type.googleapis.com/temporal.api.errordetails.v1.NamespaceNotFoundFailure"
    assert (await api("/api/v1/namespaces/nope/workflows", None, 404))["details"] == [
        {"@type": kind, "namespace": "nope"}
    ]
    assert await api("/api/v1/nope", None, 404) == {"code": 5, "message": "Not Found"}
    assert await api(f"workflows/{name}", None, 501, "PUT") == {"code": 12, "message": "Method Not Allowed"}
    signal = f"workflows/{name}/signal/s"
    for path, body, words in [
        (signal, {"nope": 1}, "nope"),
        (signal, "{", "EOF"),
        (signal, {"input": 5}, "5"),
        (signal, {"identity": "x" * (5 << 20)}, "large"),
        ("workflows?page_size=x", None, "ize"),
        ("workflows?query=a&query=b", None, "query"),
    ]:
        error = await api(path, body, 400)
        assert error["code"] == 3 and words in error["message"], error


@pytest.mark.outlast_only("it rounds numbers, and cannot route a slash")
async def test_text_and_numbers_pass_unchanged(api, client, name):
    name, numbers = f"{name}/<é> ?%+", [12345678901234567890123, {"z": 1, "a": 2}]
    await api(f"workflows/{quote(name, safe='')}", "\ufeff" + json.dumps(launch("q", input=numbers)))
    shown = (await first_event(api, quote(name, safe="")))["input"]
    assert json.dumps(shown) == json.dumps(numbers)
    event = (await Hand(client, name).history())[0]
    assert values(event.workflow_execution_started_event_attributes.input) == numbers


@pytest.mark.outlast_only("it ignores the parameters of a POST")
@pytest.mark.parametrize("parameter", ["workflowExecution.runId", "execution.run_id", "runId"])
async def test_a_run_id_in_the_query_counts(api, name, parameter):
    path = f"workflows/{name}"
    old = (await api(path, launch(name)))["runId"]
    await api(f"{path}/terminate", {})
    new = (await api(path, launch(name)))["runId"]

    async def status(query=""):
        return (await api(path + query))["workflowExecutionInfo"]["status"].rsplit("_")[-1]

    await api(f"{path}/terminate?{parameter}={old}", {}, 404)
    assert (await status(), await status(f"?{parameter}={old}")) == ("RUNNING", "TERMINATED")
    await api(f"{path}/terminate?{parameter}={new}&reason=stop", {"workflowExecution": {"runId": new}})
    assert (await api(f"{path}/history"))["history"]["events"][-1][
        "workflowExecutionTerminatedEventAttributes"
    ]["reason"] == "stop"


@pytest.mark.outlast_only("it ignores them")
async def test_no_parameter_of_a_change_is_passed_over(api, name):
    path = f"workflows/{name}"
    await api(path, launch(name))
    for call, body, words in [
        (f"{path}/terminate?run=1", {}, 'unknown parameter "run"'),
        (f"{path}/terminate?reason=a", {"reason": "b"}, "reason is given twice"),
        (f"{path}/terminate?namespace=other", {}, "namespace is given twice"),
        (f"{path}?taskQueue=a&taskQueue.name=b", {}, "taskQueue is an object"),
    ]:
        assert words in (await api(call, body, 400))["message"]
    await api(f"schedules/{name}?t=123", status=404, method="DELETE")
    assert (await api(f"{path}?t=123"))["workflowExecutionInfo"]["status"].endswith("RUNNING")
    assert await api("workflow-count", {"query": f"WorkflowId = '{name}-not'"}, method="GET") == {}
    assert await api(f"workflow-count?query={quote(f'WorkflowId = {name!r} AND CloseTime IS NULL')}") == {
        "count": "1"
    }


@pytest.mark.outlast_only("it ignores the parameters of a POST")
async def test_a_parameter_may_repeat_the_body(api, name):
    body = launch(name, priority={"priorityKey": 1, "fairnessWeight": 2.0}, workflowIdReusePolicy=3)
    assert "given twice" in (await api(f"workflows/{name}?priority.priorityKey=2", body, 400))["message"]
    same = "priority.priorityKey=1&priority.fairnessWeight=2&workflowIdReusePolicy=RejectDuplicate"
    await api(f"workflows/{name}?{same}", body)
    assert (await first_event(api, name))["priority"] == {"priorityKey": 1, "fairnessWeight": 2}


@pytest.mark.parametrize("header", ["Accept", "Content-Type"])
@pytest.mark.parametrize("suffix", ["", "+pretty", "+no-payload-shorthand", "+pretty+no-payload-shorthand"])
async def test_a_media_type_chooses_the_style(api, server, name, header, suffix):
    def fetch():
        with closing(HTTPConnection(server.http_address)) as link:
            link.request(
                "GET", f"{NAMESPACE}/workflows/{name}/history", headers={header: f"application/json{suffix}"}
            )
            return link.getresponse().read().decode()

    await api(f"workflows/{name}", launch(name, input=[1]))
    text = await asyncio.to_thread(fetch)
    shown = json.loads(text)["history"]["events"][0]["workflowExecutionStartedEventAttributes"]["input"]
    long = {"payloads": [{"metadata": {"encoding": b64("json/plain")}, "data": b64("1")}]}
    assert shown == (long if "shorthand" in suffix else [1])
    assert text.startswith("{\n") == ("pretty" in suffix)


@pytest.mark.outlast_only("it has no such limits")
async def test_swollen_bodies_are_refused(api, name):
    wide = await api(f"workflows/{name}", launch(name, input=[0] * 100_000), 400)
    deep = await api("activity-fail", '{"failure":' + '{"cause":' * 5000 + "{}" + "}" * 5001, 400)
    assert "20000 values" in wide["message"] and "recursion" in deep["message"]
