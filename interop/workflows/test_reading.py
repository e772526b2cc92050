"""Reading histories, task queues and the server's description of itself."""

import asyncio

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import WorkflowHistoryEventFilterType

from helpers.by_hand import Hand, finish, kind
from helpers.support import eventually, refused, worker
from helpers.workflows import Echo


async def test_small_pages_add_up_to_the_history_in_both_directions(client, hand):
    await hand.start()
    for _ in range(10):
        await hand.signal("s")
    await hand.decide(finish())
    history = await hand.history()
    assert [event.event_id for event in history] == list(range(1, 16))
    for method, expected in [("history", history), ("history_reverse", history[::-1])]:
        fields = {"execution": hand.execution, "maximum_page_size": 3}
        pages = [await hand.call(f"get_workflow_execution_{method}", **fields)]
        while token := pages[-1].next_page_token:
            pages.append(await hand.call(f"get_workflow_execution_{method}", **fields, next_page_token=token))
        assert len(pages) > 1
        assert [event for page in pages for event in page.history.events] == expected


async def test_a_long_poll_follows_a_run_to_its_end(client, hand):
    await hand.start()
    handle = client.get_workflow_handle(hand.id)

    async def follow(**options):
        return [kind(event) async for event in handle.fetch_history_events(wait_new_event=True, **options)]

    followers = asyncio.gather(follow(), follow(event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT))
    await hand.decide()
    await hand.signal("s")
    await hand.decide(finish())
    assert await followers == [await hand.kinds(), ["WorkflowExecutionCompleted"]]


async def test_an_unknown_workflow_or_namespace_is_not_found(client, hand):
    for missing in (hand, Hand(client, hand.id, namespace="no-such-namespace")):
        for read in (missing.describe, missing.history):
            with refused("NOT_FOUND"):
                await read()


async def test_a_task_queue_reports_its_backlog_and_then_its_pollers(client, name, start, hand):
    def describe():
        fields = {"task_queue": hand.queue, "task_queue_type": "TASK_QUEUE_TYPE_WORKFLOW"}
        return hand.call("describe_task_queue", **fields, report_stats=True)

    handles = [await start(Echo.run, "x", id=f"{name}-{number}") for number in range(3)]
    waiting = await eventually(describe, lambda queue: queue.stats.approximate_backlog_count == 3)
    assert not waiting.pollers
    async with worker(client, name, Echo, identity="worker-7"):
        await asyncio.gather(*(handle.result() for handle in handles))
        assert [poller.identity for poller in (await describe()).pollers] == ["worker-7"]


async def test_a_cancelled_poll_takes_no_task_with_it(hand):
    poll = asyncio.create_task(hand.poll())
    await eventually(
        lambda: hand.call("describe_task_queue", task_queue=hand.queue), lambda queue: queue.pollers
    )
    poll.cancel()
    await asyncio.sleep(0.5)
    await hand.start()
    assert (await hand.poll()).attempt == 1


async def test_the_server_is_healthy_and_offers_what_sdks_look_for(client, hand):
    assert await client.service_client.check_health()
    with refused("NOT_FOUND"):
        await client.service_client.check_health(service="unknown")
    system = (await client.workflow_service.get_system_info(GetSystemInfoRequest())).capabilities
    assert system.sdk_metadata and system.eager_workflow_start and system.upsert_memo
    namespace = (await hand.call("describe_namespace")).namespace_info
    assert namespace.name == "default" and namespace.capabilities.sync_update
