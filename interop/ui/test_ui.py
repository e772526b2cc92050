"""The web UI, in Chromium. A script error, a breach of policy or a call to another host fails a test."""

import asyncio
import base64
import dataclasses
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, urlsplit

import pytest
from google.protobuf import json_format
from playwright.async_api import async_playwright, expect
from temporalio import activity, converter, workflow
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleSpec,
    WorkflowHistory,
)
from temporalio.exceptions import ApplicationError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from helpers import servers
from helpers.by_hand import Hand, command, payloads
from helpers.clusters import Cluster
from helpers.deployments import Deployment
from helpers.security import secured
from helpers.support import PATIENCE_S, eventually, seconds, worker
from helpers.workflows import Echo, Notebook

pytestmark = pytest.mark.outlast_only("its UI is another")
expect.set_options(timeout=PATIENCE_S * 1000)

QUIET = (
    "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
)
MARKUP = "<img src=x onerror=alert(1)></title>\"'&amp; /../%2F%00?a=b#c+\\"


@activity.defn
async def charge(card: str) -> str:
    if card != "good" or activity.info().attempt < 3:
        delay = seconds(0.01 if activity.info().attempt < 5 else 3600)
        raise ApplicationError(f"{card} is declined", type="CardError", next_retry_delay=delay)
    return "receipt-7"


@workflow.defn
class Order:
    @workflow.run
    async def run(self, card: str) -> str:
        receipt = await workflow.execute_activity(charge, card, start_to_close_timeout=seconds(60))
        await workflow.sleep(0.01, summary="cooling off")
        return await workflow.execute_child_workflow(
            "Echo", receipt, id=f"{workflow.info().workflow_id}/mail"
        )


@pytest.fixture(scope="session")
async def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "these tests need chromium on PATH, or CHROMIUM set"
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=QUIET.split())


@pytest.fixture
async def page(browser):
    context, faults = await browser.new_context(ignore_https_errors=True), []
    page = await context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda sent: urlsplit(sent.url).hostname == "127.0.0.1" or faults.append(sent.url))
    yield page
    await context.close()
    assert not faults


def home(server):
    return f"http://{server.http_address}"


@pytest.fixture
async def tenant(server, name, page):
    """A client of a new namespace, whose overview is open."""
    client = await Client.connect(server.address, namespace=name)
    await Hand(client, "", name).register()
    await page.goto(f"{home(server)}/ui/{name}/overview")
    return client


async def follow(page, *links):
    for link in links:
        async with page.expect_navigation():
            await page.get_by_role("link", name=link, exact=True).first.click()


async def search(page, text):
    await page.get_by_role("searchbox").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def confirm(page, action, fields=None):
    await page.locator(".actions > button", has_text=re.compile(f"^{action}$")).click()
    dialog = page.get_by_role("dialog")
    for label, text in (fields or {}).items():
        await dialog.get_by_label(label).fill(text)
    await dialog.get_by_role("button", name=action, exact=True).click()
    return dialog


async def act(page, action, fields=None):
    async with page.expect_navigation():
        await confirm(page, action, fields)


def status(page):
    return expect(page.locator("h1 .badge"))


async def test_a_workflow_shows_its_version(page, server, client, name):
    shop = Deployment(client, name)
    await shop.enrol("1")
    await shop.build("1").begin(versioning_override=shop.pin("1"))
    await page.goto(f"{home(server)}/ui/default/workflow?id={quote(name)}")
    await expect(page.locator("dl.facts").first).to_contain_text("Pinned, by an override")
    await follow(page, f"{name}:1")
    await expect(page.get_by_role("link", name=name, exact=True).first).to_be_visible()


async def test_from_a_problem_to_its_workflow(page, tenant):
    await expect(page.get_by_role("heading", name="No problems")).to_be_visible()
    async with worker(tenant, "orders", Order, Echo, charge):
        await tenant.execute_workflow(Order.run, "good", id="fine", task_queue="orders")
        await tenant.start_workflow(Order.run, "stolen", id="stuck", task_queue="orders")

        async def overview():
            await page.reload()
            return await page.locator(".finding").inner_text()

        await eventually(overview, lambda text: 'The activity "charge" keeps failing in 1 workflow' in text)
        assert await page.locator(".tile b").all_inner_texts() == ["1", "3", "2", "0"]
        await follow(page, "stuck")
        await expect(page.locator(".finding")).to_contain_text("CardError: stolen is declined")
        await expect(page.locator(".command")).to_contain_text("temporal activity reset --workflow-id=stuck")
        await expect(page.get_by_role("row", name="charge Scheduled 6 orders")).to_be_visible()
        await follow(page, "Stack trace")
        await expect(page.locator(".payload")).to_contain_text("Stack for")

        await follow(page, "Workflows", "Completed 2", "fine")
        rows = page.locator(".timeline .row")
        await expect(rows).to_have_text(
            [re.compile(it) for it in ["charge.*Attempt 3", "cooling off", "Echo"]]
        )
        assert await page.locator(".columns .payload").all_inner_texts() == ['"good"', '"receipt-7"']
        await rows.first.click()
        await expect(rows.first).to_contain_text("CardError: good is declined")
        await rows.last.click()
        await follow(page, "fine/mail", "fine", "History")
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Download").click()
    history = WorkflowHistory.from_json("fine", (await (await download.value).path()).read_text())
    assert history.events == (await tenant.get_workflow_handle("fine").fetch_history()).events
    await Replayer(workflows=[Order], workflow_runner=UnsandboxedWorkflowRunner()).replay_workflow(history)


async def test_start_signal_query_reset_cancel_and_terminate(page, tenant):
    notebook = tenant.get_workflow_handle("book")
    async with worker(tenant, "notes", Notebook):
        await follow(page, "Workflows")
        await act(page, "Start a workflow", {"type": "Notebook", "queue": "notes", "Workflow id": "book"})
        await expect(page.locator(".finding")).to_contain_text("Waiting for a signal")

        dialog = await confirm(page, "Signal", {"Name": "note", "Input": "hello"})
        await expect(dialog).to_contain_text("Argument 1 is not JSON")
        await expect(dialog.locator("datalist option")).to_have_count(2)
        await expect(dialog.get_by_label("Input")).to_have_value("hello")
        await page.keyboard.press("Escape")
        await act(page, "Signal", {"Input": '"héllo 12345678901234567890"'})
        await expect(page.get_by_role("status")).to_have_text("Signal sent.")
        dialog = await confirm(page, "Query", {"Name": "read"})
        await expect(dialog.locator(".payload")).to_have_text('[\n  "héllo 12345678901234567890"\n]')
        await page.keyboard.press("Escape")

        await page.get_by_role("button", name="Terminate").click()
        await page.get_by_role("button", name="Close").click()
        first = (await notebook.describe()).run_id
        await act(page, "Pause")
        await status(page).to_have_text("Paused")
        await act(page, "Unpause")
        await act(page, "Cancel")
        await status(page).to_have_text("Canceled")
        await page.get_by_role("button", name="Reset").click()
        await page.get_by_label("Go back to").select_option("4")
        async with page.expect_navigation():
            await page.get_by_role("dialog").get_by_role("button", name="Reset").click()
        await status(page).to_have_text("Running")
        assert (await notebook.describe()).run_id != first
        assert await notebook.query("read") == ["héllo 12345678901234567890"]
        await act(page, "Terminate", {"Reason": "by mistake"})
        await expect(page.locator(".finding")).to_contain_text('for the reason "by mistake"')


async def test_a_link_changes_nothing(page, tenant, server):
    run = await tenant.start_workflow("Echo", id="w", task_queue="q")
    response = await page.goto(f"{home(server)}/ui/{tenant.namespace}/terminate?id=w")
    assert response.status == 404
    assert (await run.describe()).close_time is None


async def test_live_updates_keep_what_the_user_is_doing(page, tenant):
    async with worker(tenant, "notes", Notebook):
        run = await tenant.start_workflow(Notebook.run, id="w", task_queue="notes")
        await run.signal("note", {"large": 12345678901234567890})
        await follow(page, "Workflows", "w", "History")
        row = page.locator(".row", has_text="Workflow execution signaled").last
        await row.locator("summary").click()
        await expect(row).to_contain_text('"large": 12345678901234567890')
        await page.get_by_role("button", name="Signal").click()
        await page.keyboard.type("half")
        await run.signal("unheard")
        await expect(page.locator(".row", has_text="unheard")).to_have_count(1)
        await page.keyboard.type(" typed")
        await expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("half typed")
        await expect(row.locator(".payload")).to_be_visible()
        await run.terminate()
        await status(page).to_have_text("Terminated")


async def test_a_page_that_got_no_answer_recovers(page, postgres, tmp_path, name):
    roles = ["frontend,matching,worker", "history"]
    with Cluster(tmp_path, postgres.fresh(), roles, {"lease_seconds": 2}) as cluster:
        frontend, history = cluster.nodes
        await Hand(await Client.connect(cluster.address), name).start()
        history.kill()
        await page.goto(f"http://{frontend.http}/ui/default/workflow?id={name}")
        await expect(page).to_have_title(re.compile("No answer"))
        await asyncio.to_thread(history.start)
        await status(page).to_have_text("Running")


async def test_search_and_paging(page, tenant):
    await asyncio.gather(*(tenant.start_workflow("Echo", id=f"w-{n:02}", task_queue="q") for n in range(60)))
    await tenant.get_workflow_handle("w-15").terminate()
    ids = page.locator("tbody td:first-child")
    await follow(page, "Workflows")
    await search(page, "TaskQueue = 'q' ORDER BY WorkflowId")
    await follow(page, "Running 59")
    await expect(ids).to_have_text([f"w-{n:02}" for n in range(51) if n != 15])
    await follow(page, "Next")
    await expect(ids).to_have_text([f"w-{n}" for n in range(51, 60)])
    await search(page, "w-1")
    await expect(ids).to_have_count(9)
    await search(page, "TaskQeue = 'q'")
    await expect(page.locator(".error")).to_contain_text("the nearest is TaskQueue")


async def test_a_history_of_many_pages(page, tenant):
    hand = Hand(tenant, "long", tenant.namespace)

    def markers(numbers):
        return [command("record_marker", marker_name=f"m{n}", details={"n": payloads(n)}) for n in numbers]

    await hand.begin(*markers(range(5, 700)))
    await follow(page, "Workflows", "long", "History")
    await hand.signal("more")
    await hand.decide(*markers(range(704, 1000)))
    await expect(page.get_by_role("navigation", name="Pages")).to_contain_text("1–100 of 999")
    for number in [256, 257, 699, 999]:
        await search(page, str(number))
        await expect(page.locator(".row[open] .payload")).to_have_text(str(number))
    await search(page, "m99")
    await expect(page.locator(".row")).to_have_count(11)


@pytest.mark.parametrize("odd", [MARKUP, "..", "a\0b\n\u202e"])
async def test_odd_names_are_text_and_their_links_work(page, server, odd):
    shown = odd.replace("\0", r"\u{0}").replace("\n", r"\n").replace("\u202e", r"\u{202e}")
    client = await Client.connect(server.address, namespace=odd)
    hand = await Hand(client, odd, odd).register()
    await hand.begin(
        hand.activity(activity_type={"name": odd}), workflow_type={"name": odd}, input=payloads(odd)
    )
    task = await hand.poll_activity()
    await hand.fail_activity(task, type=odd, next_retry_delay=seconds(3600))
    action = {
        "start_workflow": {"workflow_id": odd, "workflow_type": {"name": odd}, "task_queue": hand.queue}
    }
    await hand.call("create_schedule", schedule_id=odd, request_id="1", schedule={"action": action})

    await page.goto(home(server))
    await follow(page, "Namespaces", shown, "Task queues", shown, "Its workflows", shown)
    await expect(page).to_have_title(f"{shown} · Outlast")
    await expect(page.locator(".finding").first).to_contain_text(f'The activity "{shown}" has failed')
    assert json.loads(await page.locator(".columns .payload").inner_text()) == odd
    await page.locator(".row").click()
    await expect(page.locator(".events")).to_contain_text(shown)
    assert await page.locator("main img").count() == 0
    await act(page, "Terminate")
    await status(page).to_have_text("Terminated")
    await follow(page, "All runs", shown, "Schedules", shown)
    await act(page, "Pause")
    await status(page).to_have_text("Paused")


async def test_by_keyboard_alone(page, tenant):
    run = await tenant.start_workflow("Echo", id="wanted", task_queue="q")
    await tenant.start_workflow("Echo", id="other", task_queue="q")

    async def leave_by(*keys):
        async with page.expect_navigation():
            for key in keys:
                await page.keyboard.press(key)

    await leave_by("/")
    await leave_by("/", *"wan", "Enter")
    await leave_by("j", "Enter")
    await expect(page.get_by_role("heading", level=1)).to_contain_text("wanted")
    # The first stop skips the side bar, and the first button is Signal.
    await leave_by("Tab", "Enter", "Tab", "Enter", *"go", "Enter")
    signal = await Hand(tenant, run.id, tenant.namespace).wait_for("WorkflowExecutionSignaled")
    assert (signal.signal_name, signal.identity) == ("go", "outlast-ui")


async def test_the_other_pages_on_a_dark_phone(page, tenant, server):
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.emulate_media(color_scheme="dark")
    runtime = Runtime(telemetry=TelemetryConfig(), worker_heartbeat_interval=seconds(1))
    client = await Client.connect(
        server.address, namespace=tenant.namespace, runtime=runtime, identity="box-7"
    )
    action = ScheduleActionStartWorkflow(Echo.run, "hi", id="greeting", task_queue="mail")
    await client.create_schedule("daily", Schedule(action, ScheduleSpec(cron_expressions=["30 2 * * 1-5"])))
    async with worker(client, "mail", Echo):
        await client.execute_workflow(Echo.run, "hi", id="w" * 300, task_queue="mail")
        for link, words in [
            ("Workflows", "Completed"),
            ("w" * 300, "Completed after"),
            ("History", "Workflow execution completed"),
            ("Task queues", "Served"),
            ("mail", "box-7"),
            ("Its workers", "temporal-python"),
            ("Namespaces", tenant.namespace),
            ("Nodes", "Serving"),
            ("Overview", "No problems"),
            ("Schedules", "30 2 * * 1-5"),
            ("daily", "It has started no workflow"),
        ]:
            await follow(page, link)
            await expect(page.get_by_role("main")).to_contain_text(words)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, link
        await act(page, "Trigger")
        await expect(page.get_by_role("link", name="greeting-")).to_be_visible()
    await expect(page.locator("html")).to_have_css("background-color", "rgb(14, 17, 22)")
    await page.get_by_role("button", name="Theme").click()
    await page.reload()
    await expect(page.locator("html")).to_have_css("background-color", "rgb(246, 247, 249)")


def seal(payload):
    return Payload(
        metadata={"encoding": b"binary/sealed"}, data=base64.b85encode(payload.SerializeToString())
    )


def unseal(payload):
    return Payload.FromString(base64.b85decode(payload.data))


class Seal(converter.PayloadCodec):
    async def encode(self, payloads):
        return list(map(seal, payloads))

    async def decode(self, payloads):
        return list(map(unseal, payloads))


@contextmanager
def codec_server(namespaces):
    class Handler(BaseHTTPRequestHandler):
        def do_OPTIONS(self):
            self.send_response(200)
            self.send_header("Access-Control-Allow-Origin", self.headers["Origin"])
            self.send_header("Access-Control-Allow-Headers", "content-type, x-namespace")
            self.end_headers()

        def do_POST(self):
            namespaces.add(self.headers["X-Namespace"])
            given = json_format.Parse(self.rfile.read(int(self.headers["Content-Length"])), Payloads())
            change = {"/codec/encode": seal, "/codec/decode": unseal}[self.path]
            self.do_OPTIONS()
            self.wfile.write(
                json_format.MessageToJson(Payloads(payloads=map(change, given.payloads))).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/codec/"
        listener.shutdown()


async def test_the_browser_calls_the_codec_server(page, tmp_path):
    namespaces, posts = set(), []
    page.on("request", lambda sent: "/ui/" in sent.url and posts.append(sent.post_data or ""))
    with codec_server(namespaces) as url, servers.outlast(tmp_path, {"codec_server": url}) as server:
        sealing = dataclasses.replace(converter.default(), payload_codec=Seal())
        client = await Client.connect(server.address, data_converter=sealing)
        async with worker(client, "q", Echo):
            await page.goto(home(server))
            await follow(page, "Workflows")
            await act(page, "Start a workflow", {"type": "Echo", "queue": "q", "Input": '"cärd 4242x"'})
            await expect(page.locator(".payload code")).to_have_text(['"cärd 4242x"'] * 2)
        assert namespaces == {"default"}
        assert "4242x" not in "".join(posts) + await (await page.request.get(page.url)).text()

        await page.route(f"{url}*", lambda route: route.abort())
        await page.reload()
        await expect(page.locator(".payload").first).to_contain_text("did not decode")
        await follow(page, "Workflows")
        dialog = await confirm(page, "Start a workflow", {"type": "Echo", "queue": "q", "Input": "1"})
        await expect(dialog).to_contain_text("did not encode")
        assert (await client.count_workflows()).count == 1


async def test_signing_in(page, tmp_path):
    async def sign_in(key):
        await page.get_by_label("API key or JWT").fill(key)
        await page.get_by_role("button", name="Sign in").click()

    with secured(tmp_path) as it:
        site, run = f"https://{it.server.http_address}", Hand(await it.client(it.admin), "w")
        await run.start(input=payloads("card 4242"))
        await Hand(run.client, "", "theirs").register()
        reader, other = it.outlast("access add kim default:read"), it.outlast("access add lee theirs:read")

        assert (await page.goto(f"{site}/ui/default/workflow?id=w")).status == 401
        await sign_in("wrong")
        await expect(page.locator(".error")).to_be_visible()
        await sign_in(f" {reader} ")
        await expect(page.locator(".payload")).to_have_text('"card 4242"')
        await expect(page.locator(".finding")).to_contain_text("No worker")
        [cookie] = await page.context.cookies()
        assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
        assert reader not in await page.content()
        await expect(await confirm(page, "Terminate")).to_contain_text("lacks the permission default:write")

        it.outlast("access revoke kim")
        await expect(page.locator(".gate .error")).to_contain_text("revoked")
        await sign_in(other)
        await expect(page.get_by_role("heading", name="Not allowed")).to_be_visible()
        for path in ["workflow", "history", "events", "history.json"]:
            assert (await page.goto(f"{site}/ui/default/{path}?id=w&events=1")).status == 403
        await page.goto(site)
        assert page.url == f"{site}/ui/theirs/overview"
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert await page.context.cookies() == []

        it.outlast("access add billing default:read --certificate")
        assert await it.get("/ui/default/workflow?id=w", it.files("billing")) == 200
        assert "PROBLEM: No worker" in it.outlast("explain w")


async def test_terminate_follows_a_run_and_spares_a_later_workflow(page, tenant):
    hand, run = Hand(tenant, "w", tenant.namespace), tenant.get_workflow_handle("w")

    async def terminate_after(change):
        await hand.start()
        await follow(page, "Workflows", "w")
        await page.get_by_role("button", name="Terminate").click()
        await change()
        await page.get_by_role("dialog").get_by_role("button", name="Terminate").click()

    await terminate_after(lambda: hand.decide(command("continue_as_new_workflow_execution")))
    await expect(page.get_by_role("status")).to_have_text("Terminated.")
    assert (await run.describe()).status.name == "TERMINATED"
    await terminate_after(
        lambda: hand.start(workflow_id_conflict_policy="WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING")
    )
    await expect(page.get_by_role("dialog").locator(".error")).to_be_visible()
    assert (await run.describe()).status.name == "RUNNING"
