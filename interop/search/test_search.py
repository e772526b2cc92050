"""Listing and counting workflows."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice import v1 as operator
from temporalio.client import Client

from helpers.by_hand import Hand, command, finish, payloads
from helpers.support import eventually, refused

ATTRIBUTES = {
    "Colour": "KEYWORD",
    "shop-name": "KEYWORD",
    "Note": "TEXT",
    "Size": "INT",
    "Price": "DOUBLE",
    "Paid": "BOOL",
    "Due": "DATETIME",
    "Tags": "KEYWORD_LIST",
}


async def add(client, kinds, namespace="default"):
    kinds = {name: IndexedValueType.Value(f"INDEXED_VALUE_TYPE_{kind}") for name, kind in kinds.items()}
    request = operator.AddSearchAttributesRequest(namespace=namespace, search_attributes=kinds)
    await client.operator_service.add_search_attributes(request)


def fields(**values):
    return {"indexed_fields": {name: payloads(value).payloads[0] for name, value in values.items()}}


@pytest.fixture(scope="module")
async def is_temporal(client, pytestconfig):
    """Adds the attributes. Temporal takes a while to learn of them, and to list what was written."""
    await add(client, ATTRIBUTES)
    if is_temporal := pytestconfig.getoption("server") == "temporal":
        await asyncio.sleep(3)
    return is_temporal


class Runs:
    """The runs of one test, by short names. They share a task queue, which keeps other tests' runs out."""

    def __init__(self, client, name, is_temporal):
        self.client, self.name, self.is_temporal = client, name, is_temporal
        self.call = Hand(client, name).call

    async def start(self, short, **attributes):
        hand = Hand(self.client, self.name + short, queue=self.name)
        await hand.start(search_attributes=fields(**attributes), workflow_type={"name": self.name})
        return hand

    def shorts(self, executions):
        return [each.execution.workflow_id.removeprefix(self.name) for each in executions]

    async def pages(self, method="list_workflow_executions", **fields):
        token = b""
        while True:
            page = await self.call(method, next_page_token=token, **fields)
            if page.executions:
                yield "".join(self.shorts(page.executions))
            if not (token := page.next_page_token):
                return

    async def find(self, condition="RunId IS NOT NULL", order=""):
        query = f"TaskQueue = '{self.name}' AND ({condition}) {order}"
        found = "".join([page async for page in self.pages(query=query)])
        count = (await self.call("count_workflow_executions", query=query)).count
        return found, count

    async def check(self, condition, expected):
        def is_right(answer):
            return (sorted(answer[0]), answer[1]) == (sorted(expected), len(expected))

        if self.is_temporal:
            await eventually(lambda: self.find(condition), is_right)
        assert is_right(answer := await self.find(condition)), (condition, answer)


@pytest.fixture
def runs(client, name, is_temporal):
    return Runs(client, name, is_temporal)


@pytest.mark.outlast_only("it does not take a doubled quote")
async def test_a_doubled_quote(runs):
    await runs.start("a")
    await runs.start("a'")
    page = await runs.call("list_workflow_executions", query=f"WorkflowId = '{runs.name}a'''")
    assert runs.shorts(page.executions) == ["a'"]
    only = {"workflow_id": f"{runs.name}a'"}
    page = await runs.call("list_open_workflow_executions", execution_filter=only)
    assert runs.shorts(page.executions) == ["a'"]


@pytest.mark.outlast_only("it finds none of them")
async def test_backslash_escapes(runs):
    for short, colour in zip("abcd", ["x\\y", 'x"y', "x'y", "xy"], strict=True):
        await runs.start(short, Colour=colour)
    await runs.check(r"Colour = 'x\\y'", "a")
    await runs.check(r'Colour = "x\"y"', "b")
    await runs.check(r"Colour = 'x\'y'", "c")


async def test_text_is_found_by_its_words(runs):
    for short, note in zip("abc", ["foo-bar", "bar, then Fóo", "food"], strict=True):
        await runs.start(short, Note=note)
    await runs.start("d")
    await runs.check("Note = 'foo-bar'", "a")
    await runs.check("Note = 'FOO'", "ab")
    await runs.check("Note = 'then food'", "bc")
    await runs.check("Note != 'bar'", "cd")


async def test_statuses(runs):
    await (await runs.start("c")).decide(finish())
    await runs.start("r")
    await (await runs.start("t")).terminate()
    await runs.check("ExecutionStatus = 'Terminated'", "t")
    await runs.check("ExecutionStatus IN ('Running','Completed')", "rc")
    await runs.check("ExecutionStatus != 1 AND HistoryLength = 5 AND ExecutionDuration < '1h'", "c")


@pytest.mark.outlast_only("it compares a time with true")
async def test_a_value_of_the_wrong_type_is_refused(runs):
    with refused("INVALID_ARGUMENT") as raised:
        await runs.call("list_workflow_executions", query="StartTime = true")
    assert "character 13" in raised.value.message


async def test_datetimes_with_offsets(runs):
    await runs.start("a", Due="2026-03-01T00:00:00+00:00")
    await runs.start("b", Due="2026-03-01T00:00:00-06:00")
    await runs.check("Due BETWEEN '2026-02-28T23:59:59Z' AND '2026-03-01T00:00:01Z'", "a")
    await runs.check("Due BETWEEN '2026-03-01T05:59:59Z' AND '2026-03-01T06:00:01Z'", "b")
    if not runs.is_temporal:
        await runs.check("Due = '2026-03-01T00:00:00Z'", "a")
        await runs.check("Due > '2026-03-01'", "b")


async def test_open_and_closed_lists(runs):
    hands = {short: await runs.start(short) for short in "ABCDE"}
    for short in "BCA":
        await hands[short].terminate()
    await runs.check("CloseTime IS NOT NULL", "ABC")

    async def pages(which, **fields):
        fields = {"type_filter": {"name": runs.name}, "maximum_page_size": 1} | fields
        return [page async for page in runs.pages(f"list_{which}_workflow_executions", **fields)]

    assert await pages("closed") == ["A", "C", "B"]
    assert await pages("open") == ["E", "D"]
    closed_at = (await hands["C"].describe()).workflow_execution_info.close_time.ToDatetime(UTC)
    assert await pages("closed", start_time_filter={"earliest_time": closed_at}) == ["A", "C"]
    assert await pages("open", start_time_filter={"earliest_time": closed_at}) == []
    assert await pages("open", start_time_filter={"earliest_time": datetime.min, "latest_time": closed_at})
    newest = await pages("closed", type_filter=None, maximum_page_size=1000, status_filter={"status": 5})
    assert "ACB" in "".join(newest)
    with refused("INVALID_ARGUMENT"):
        await pages("closed", type_filter=None, status_filter={"status": 1})
    scanned = runs.pages("scan_workflow_executions", query=f"TaskQueue = '{runs.name}'")
    assert [page async for page in scanned] == ["EDACB"]


async def test_keyword_lists_match_by_whole_members(runs):
    for short, tags in zip("abc", [["red", "dark blue"], ["blue"], ["reddish", "red-blue"]], strict=True):
        await runs.start(short, Tags=tags)
    await runs.start("d")
    await runs.check("Tags = 'red'", "a")
    await runs.check("Tags IN ('blue', 'reddish')", "bc")
    await runs.check("Tags != 'red'", "bcd")
    await runs.check("Tags NOT IN ('red', 'blue')", "cd")


async def test_lower_case_keywords_and_backticks(runs):
    await runs.start("a", Colour="red", Size=1, Price=0.5, Paid=True)
    await runs.start("b", Colour="Red", Size=2, Price=-3, Paid=False)
    await runs.start("c", **{"shop-name": "corner"})
    await runs.check("Colour in ('red') or Size between 2 and 3 and Paid = false", "ab")
    await runs.check("Colour not in ('red')", "b")
    await runs.check("Colour is null", "c")
    await runs.check("Colour starts_with 'R' and Price < 0.5", "b")
    await runs.check("`shop-name` = 'corner' and `ExecutionStatus` = 'Running'", "c")


async def test_upserts_children_and_deletion_show(runs):
    parent = await runs.start("p", Colour="red", Size=1)
    child = Hand(runs.client, runs.name + "c", queue=runs.name)
    upsert = command("upsert_workflow_search_attributes", search_attributes=fields(Colour="blue", Size=None))
    await parent.decide(upsert, child.as_child(search_attributes=fields(Size=7)))
    await parent.wait_for("ChildWorkflowExecutionStarted")
    await runs.check("Colour = 'blue' AND Size IS NULL", "p")
    await runs.check(f"ParentWorkflowId = '{parent.id}' AND Size = 7", "c")
    await runs.check(f"RootWorkflowId = '{parent.id}'", "pc")
    await child.call("delete_workflow_execution", workflow_execution=child.execution)
    await eventually(child.is_gone)
    await runs.check("RunId IS NOT NULL", "p")


@pytest.mark.outlast_only("its lists leave out some fields")
async def test_a_list_shows_what_describe_does(runs):
    hand = Hand(runs.client, runs.name)
    values = {"Colour": "é", "Note": "A b", "Size": -1, "Price": 0.5, "Paid": True, "Tags": ["b"]}
    await hand.start(
        search_attributes=fields(Due="2026-03-01T00:00:00Z", **values),
        memo={"fields": {"why": payloads("because").payloads[0]}},
        priority={"priority_key": 2},
    )
    await hand.decide(command("continue_as_new_workflow_execution"))
    await hand.terminate()
    listed = [each async for each in runs.client.list_workflows(f"WorkflowId = '{hand.id}'")]
    assert len(listed) == 2 and len(listed[1].search_attributes) == 8
    for each in listed:
        described = await runs.client.get_workflow_handle(hand.id, run_id=each.run_id).describe()
        assert each.typed_search_attributes == described.typed_search_attributes
        for info in each.raw_info, described.raw_info:
            info.ClearField("auto_reset_points")
            info.ClearField("search_attributes")
        assert each.raw_info == described.raw_info


@pytest.mark.outlast_only("it has neither ORDER BY nor LIKE, and groups only by status")
async def test_order_like_and_groups(runs):
    for short, colour, size in [("a", "red", 10), ("b", "green", 9), ("c", "red", -1), ("d", None, None)]:
        await runs.start(short, Colour=colour, Size=size)
    assert await runs.find(order="ORDER BY Size") == ("cbad", 4)
    assert await runs.find(order="ORDER BY Colour DESC, Size DESC") == ("acbd", 4)
    await runs.check("Colour LIKE '%e_n'", "b")
    counted = await runs.client.count_workflows(f"TaskQueue = '{runs.name}' GROUP BY Colour")
    assert [(group.group_values, group.count) for group in counted.groups] == [(["red"], 2), (["green"], 1)]
    assert counted.count == 4

    token = (await runs.call("list_workflow_executions", query="ORDER BY Size", page_size=1)).next_page_token
    for query, bad_token in [("ORDER BY Size DESC", token), ("", b"bogus"), ("GROUP BY Colour", b"")]:
        with refused("INVALID_ARGUMENT"):
            await runs.call("list_workflow_executions", query=query, next_page_token=bad_token)


@pytest.mark.outlast_only("its lists lag")
@pytest.mark.parametrize("order", ["", "ORDER BY Size", "ORDER BY StartTime DESC"])
async def test_paging_keeps_its_place_while_other_runs_come_and_go(runs, order):
    hands = {short: await runs.start(short, Size=1) for short in "abcdefgh"}
    to_delete, found = list("hd"), ""
    async for page in runs.pages(query=f"TaskQueue = '{runs.name}' {order}", page_size=2):
        found += page
        await runs.start(str(len(found)), Size=0)
        if to_delete:
            hand = hands[to_delete.pop(0)]
            await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
    assert found == "hgfecba"


@pytest.mark.outlast_only("it has ten slots for keywords, which take a while to appear")
async def test_attributes_are_there_at_once_in_any_number_and_outlive_a_crash(own_server, name):
    client = await Client.connect(own_server.address)
    await add(client, {f"K{number}": "KEYWORD" for number in range(300)})
    runs = Runs(client, name, is_temporal=False)
    await runs.start("a", K0="x", K299="y")
    await runs.check("K299 = 'y'", "a")
    own_server.restart()
    client = await Client.connect(own_server.address)
    runs = Runs(client, name, is_temporal=False)
    await runs.check("K299 = 'y'", "a")

    request = operator.RemoveSearchAttributesRequest(namespace="default", search_attributes=["K299"])
    await client.operator_service.remove_search_attributes(request)
    with refused("INVALID_ARGUMENT"):
        await runs.find("K299 = 'y'")
    await add(client, {"K299": "INT"})
    await runs.check("K299 IS NULL", "a")
    assert [list(each.search_attributes) async for each in client.list_workflows()] == [["K0"]]


@pytest.mark.outlast_only("these limits are Outlast's")
async def test_a_query_that_is_too_slow_or_has_too_many_groups_is_refused(make_server, tmp_path, name):
    with make_server(tmp_path, {"limits.query_ms": 1000, "limits.count_groups": 2}) as server:
        client = await Client.connect(server.address)
        await add(client, {"Tags": "KEYWORD_LIST"})
        runs = Runs(client, name, is_temporal=False)
        await asyncio.gather(*(runs.start(str(number), Tags=["a" * 2000]) for number in range(300)))
        with refused("DEADLINE_EXCEEDED") as raised:
            await runs.find(" OR ".join([f"Tags LIKE '%{'a' * 1000}b%'"] * 30))
        assert "narrow it" in raised.value.message
        with refused("INVALID_ARGUMENT"):
            await client.count_workflows("GROUP BY WorkflowId")


async def test_the_cli_lists_and_counts(server, runs):
    for short, colour in zip("abc", ["red", "blue", "red"], strict=True):
        line = f"workflow start --type Any -w {runs.name}{short} -t {runs.name}"
        await server.cli(line, "--search-attribute", f'Colour="{colour}"')
    await server.cli(f"workflow terminate -w {runs.name}c")
    await runs.check("CloseTime IS NULL", "ab")
    query = f"TaskQueue = '{runs.name}' AND Colour = 'red'"

    rows = [row.split()[:3] for row in (await server.cli("workflow list --query", query)).splitlines()[1:]]
    assert rows == [["Running", f"{runs.name}a", "Any"], ["Terminated", f"{runs.name}c", "Any"]]
    [first] = json.loads(await server.cli("workflow list --limit 1 -o json --query", query))
    assert first["execution"]["workflowId"] == f"{runs.name}a"
    assert runs.name in await server.cli("workflow list")
    assert "Total: 2" in await server.cli("workflow count --query", query)
    grouped = await server.cli("workflow count --query", f"{query} GROUP BY ExecutionStatus")
    assert "Group total: 1, values: Running" in grouped and "Group total: 1, values: Terminated" in grouped
    refusal = await server.cli("workflow list --query", "Color = 'red'", status=1)
    assert runs.is_temporal or "the nearest is Colour" in refusal


async def test_the_cli_creates_lists_and_removes_attributes(server):
    async def listed():
        return [row.split() for row in (await server.cli("operator search-attribute list")).splitlines()]

    await server.cli("operator search-attribute create --name Passing --type Int --name Kept --type Bool")
    rows = await eventually(listed, lambda rows: ["Passing", "Int"] in rows)
    assert ["Kept", "Bool"] in rows and ["StartTime", "Datetime"] in rows
    await server.cli("operator search-attribute create --name Kept --type Text", status=1)
    await server.cli("operator search-attribute remove --yes --name StartTime", status=1)
    await server.cli("operator search-attribute remove --yes --name Passing")
    assert ["Kept", "Bool"] in await eventually(listed, lambda rows: ["Passing", "Int"] not in rows)
