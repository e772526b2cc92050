"""Nexus over HTTP, against servers that these tests start on loopback."""

import json
from urllib.parse import urlencode

import pytest
from temporalio.api.enums.v1 import CallbackState
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, command, failure, finish
from helpers.nexus_by_hand import Nexus, chain, payload
from helpers.nexus_outside import JSON, allowing, call_back, serve
from helpers.support import eventually, refused

pytestmark = pytest.mark.outlast_only("it has no list of the URLs that endpoints may have")


@pytest.fixture
def elsewhere():
    """A second HTTP server, beside `web`."""
    yield from serve()


@pytest.fixture
def outlast(tmp_path, web):
    with allowing(tmp_path, f"{web.url}/nexus") as server:
        yield server


@pytest.fixture
async def nexus(outlast, web):
    return await Nexus(await Client.connect(outlast.address)).open(f"{web.url}/nexus/")


async def test_by_default_no_url_is_allowed(client, hand, web):
    with refused("INVALID_ARGUMENT", "nexus_allowed_urls"):
        await Nexus(client).open(web.url)
    with refused("INVALID_ARGUMENT", "nexus_allowed_urls"):
        await hand.start(completion_callbacks=[{"nexus": {"url": web.url}}])


async def test_only_urls_under_the_list_are_taken(nexus, web, elsewhere):
    for url in [f"{elsewhere.url}/nexus", web.url, f"{web.url}/nexus2", f"{web.url}/nexus/../admin"]:
        with refused("INVALID_ARGUMENT", "nexus_allowed_urls"):
            await Nexus(nexus.client).open(url)
        with refused("INVALID_ARGUMENT", "nexus_allowed_urls"):
            await nexus.handler.start(completion_callbacks=[{"nexus": {"url": url}}])


async def test_a_url_that_has_left_the_list_is_not_called(outlast, nexus, web, elsewhere):
    outlast.argv += ["--set", f"nexus_allowed_urls={elsewhere.url}"]
    outlast.restart()
    nexus.caller.client = await Client.connect(outlast.address)
    await nexus.caller.begin(nexus.operation())
    pending = await eventually(nexus.pending, lambda it: it.attempt)
    assert "nexus_allowed_urls" in pending.last_attempt_failure.message
    assert web.heard.empty()


@pytest.mark.parametrize("status", [302, 307])
async def test_no_redirect_is_followed(nexus, web, elsewhere, status):
    web.answers += [(status, {"location": f"{elsewhere.url}/nexus"}, "")] * 20
    await nexus.caller.begin(nexus.operation())
    pending = await eventually(nexus.pending, lambda it: it.attempt)
    assert "redirect" in pending.last_attempt_failure.message
    assert elsewhere.heard.empty()


async def test_names_and_headers_cannot_steer_a_request(nexus, web):
    web.answers += [(200, {"content-type": "application/json; charset=utf-8"}, '"paid"')]
    steering = {
        "service": "a/b?c",
        "operation": "%2e d#",
        "nexus_header": {"Host": "other.test", "trace": "7"},
    }
    await nexus.caller.begin(nexus.operation(**steering))
    heard = await web.next()
    assert heard.path.split("?")[0] == "/nexus/a%2Fb%3Fc/%252e%20d%23"
    assert (f"http://{heard.headers['host']}", heard.headers["trace"], heard.body) == (web.url, "7", b"7")
    assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")
    await nexus.caller.decide(nexus.operation(service=".."), nexus.operation(nexus_header={"a": "b\r\nc: d"}))
    await eventually(nexus.operation_events, lambda events: events.count("Failed") == 2)
    assert web.heard.empty()


async def test_a_response_past_the_limit_fails_the_operation(nexus, web):
    web.answers += [(200, JSON, "7" * (3 << 20)), (200, JSON, "7" * (5 << 20))]
    await nexus.caller.begin(nexus.operation(), nexus.operation())
    failed = await eventually(lambda: nexus.caller.events("NexusOperationFailed"), lambda all: len(all) == 2)
    assert all("exceeds size limit" in str(event) for event in failed)


async def test_only_the_token_that_was_sent_ends_an_operation_and_only_once(outlast, nexus, web):
    web.answers += [(201, JSON, '{"token": "ticket", "state": "running"}')]
    await nexus.caller.begin(nexus.operation())
    heard = await web.next()
    assert heard.path.endswith(urlencode({"callback": f"http://{outlast.http_address}/nexus/callback"}))
    token = heard.headers["nexus-callback-temporal-callback-token"]
    await nexus.caller.event("NexusOperationStarted")
    for wrong in ["", token[:-2], token[::-1]]:
        assert call_back(outlast, wrong, "succeeded", "1") == 400
    assert call_back(outlast, token, "running", "1") == 400
    assert call_back(outlast, token, "failed", '{"message": "no funds"}') == 200
    assert call_back(outlast, token, "succeeded", "1") == 404
    assert await nexus.operation_events() == ["Scheduled", "Started", "Failed"]
    assert (await nexus.caller.wait_for("NexusOperationFailed")).failure.cause.message == "no funds"


async def test_a_callback_that_comes_again_succeeds_again(outlast, nexus, web):
    def call_back_from(sender):
        link = {"nexus-link": f'<https://shop.test/{sender}>; type="order"'}
        return call_back(outlast, token, "succeeded", '"paid"', **link)

    web.answers += [(201, JSON, '{"token": "ticket", "state": "running"}')]
    await nexus.caller.begin(nexus.operation())
    token = (await web.next()).headers["nexus-callback-temporal-callback-token"]
    assert [call_back_from(sender) for sender in ("first", "first", "other")] == [200, 200, 404]
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]
    await nexus.caller.decide(command("continue_as_new_workflow_execution"))
    outlast.restart()
    assert [call_back_from(sender) for sender in ("first", "other")] == [200, 404]


async def test_a_callback_is_retried_until_it_is_heard(nexus, web):
    web.answers += [(503, {}, ""), (200, {}, "")]
    callback = {"nexus": {"url": f"{web.url}/nexus/done", "header": {"Order": "7"}}}
    failing = command("fail_workflow_execution", failure=failure("no funds"))
    await nexus.handler.begin(failing, completion_callbacks=[callback])
    for heard in [await web.next(), await web.next()]:
        assert (heard.headers["order"], heard.headers["nexus-operation-state"]) == ("7", "failed")
        assert json.loads(heard.body)["details"] == {"applicationFailureInfo": {"type": "Trouble"}}
    succeeded = CallbackState.CALLBACK_STATE_SUCCEEDED
    await eventually(nexus.handler.describe, lambda it: it.callbacks[0].state == succeeded)


async def test_a_server_that_never_hears_does_not_keep_a_workflow_from_deletion(nexus, web):
    hand = Hand(nexus.client, "doomed")
    await hand.begin(finish(), completion_callbacks=[{"nexus": {"url": f"{web.url}/nexus"}}])
    await web.next()
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
    await eventually(hand.is_gone)


async def test_callbacks_to_one_server_share_one_bound_however_it_is_spelled(tmp_path, web):
    settings = {"nexus_allowed_urls": web.url, "limits.nexus_calls_bytes": 1}
    urls = [f"{web.url}/done", f"{web.url}?order=7", web.url.replace("http:", "HTTP:")]
    with servers.outlast(tmp_path, settings) as server:
        hand = Hand(await Client.connect(server.address), "many")
        await hand.begin(finish(), completion_callbacks=[{"nexus": {"url": url}} for url in urls])
        failures = [each.last_attempt_failure for each in (await hand.describe()).callbacks[1:]]
        assert [each.nexus_handler_failure_info.type for each in failures] == ["RESOURCE_EXHAUSTED"] * 2


async def test_a_temporal_server_can_be_the_handler(tmp_path):
    loopback = [{"Pattern": "127.0.0.1:*", "AllowInsecure": True}]
    temporal = servers.temporal(tmp_path, {"component.callbacks.allowedAddresses": loopback})
    with temporal, allowing(tmp_path, f"http://{temporal.http_address}") as outlast:
        far = await Nexus(await Client.connect(temporal.address)).open()
        url = f"http://{temporal.http_address}{far.endpoint.url_prefix}"
        near = await Nexus(await Client.connect(outlast.address)).open(url)
        await near.caller.begin(near.operation())
        task = await far.take()
        assert task.request.start_operation.payload == payload(7)
        await far.back(task)
        links = task.request.start_operation.links
        await far.answer(task, async_success={"operation_token": "ticket", "links": links})
        started = await near.caller.event("NexusOperationStarted")
        assert [link.workflow_event.workflow_id for link in started.links] == [near.caller.id]

        await near.caller.decide(near.cancellation())
        await far.answer(await far.take())
        await near.caller.event("NexusOperationCancelRequestCompleted")
        await far.handler.decide(command("cancel_workflow_execution"))
        canceled = await near.caller.wait_for("NexusOperationCanceled")
        assert chain(canceled.failure)[1:] == [("canceled", "operation canceled")]

        await near.caller.decide(near.operation())
        await far.answer(await far.take(), failure=failure("no funds"))
        await near.caller.event("NexusOperationFailed")
        await near.caller.decide(near.operation())
        await far.refuse(await far.take(), "BAD_REQUEST")
        failed = await eventually(
            lambda: near.caller.events("NexusOperationFailed"), lambda all: len(all) == 2
        )
        causes = [chain(event.nexus_operation_failed_event_attributes.failure)[1:] for event in failed]
        assert causes == [[("application", "no funds")], [("nexus_handler", "no")]]
