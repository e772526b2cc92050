"""The Rust SDK beside the Python SDK and the CLI, and its own suite on Temporal."""

import asyncio
import json
import os
import re
import socket
import subprocess
import time
import uuid
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import timedelta
from http.client import HTTPConnection

import pytest
from google.protobuf import json_format
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payloads
from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from helpers import servers
from helpers.ports import free_address

pytestmark = pytest.mark.timeout(300, func_only=True)

EXAMPLES = servers.ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples"
KEY = "0123456789abcdef0123456789abcdef"
SECRET = "swordfish"


@activity.defn
async def shout(text: str) -> str:
    return text.upper()


@activity.defn
async def reverse(data: bytes) -> bytes:
    return data[::-1]


@activity.defn
async def refuse() -> None:
    raise ApplicationError(f"no {SECRET}", {"reason": SECRET}, type="Declined", non_retryable=True)


@workflow.defn
class CallRust:
    @workflow.run
    async def run(self, queue: str, text: str) -> list:
        options = {"task_queue": queue, "start_to_close_timeout": timedelta(seconds=30)}
        repeated = await workflow.execute_activity("repeat", args=[text, 2], **options)
        try:
            await workflow.execute_activity("decline", text, **options)
        except ActivityError as error:
            cause = error.cause
            return [repeated.decode(), cause.type, cause.message, cause.non_retryable, *cause.details]
        return []


class RemoteCodec(PayloadCodec):
    """Has the Rust codec server do the work."""

    def __init__(self, address):
        self.address = address

    async def encode(self, payloads):
        return self.post("/encode", payloads)

    async def decode(self, payloads):
        return self.post("/decode", payloads)

    def post(self, path, payloads):
        with closing(HTTPConnection(self.address)) as connection:
            connection.request("POST", path, json_format.MessageToJson(Payloads(payloads=payloads)))
            return list(json_format.Parse(connection.getresponse().read(), Payloads()).payloads)


@contextmanager
def polyglot(*arguments, encrypted=False):
    env = os.environ | ({"PAYLOAD_KEY": KEY} if encrypted else {})
    with subprocess.Popen([EXAMPLES / "polyglot", *arguments], env=env) as process:
        try:
            yield process
        finally:
            process.kill()


@asynccontextmanager
async def both_workers(client, address, encrypted=False):
    """Gives the name of the Rust worker's queue."""
    queue = str(uuid.uuid4())
    python = Worker(
        client,
        task_queue=f"{queue}-python",
        workflows=[CallRust],
        activities=[shout, reverse, refuse],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    with polyglot("work", address, queue, encrypted=encrypted) as rust:
        async with python:
            yield queue
        rust.terminate()
        assert rust.wait(30) == 0


async def call_python(client, queue):
    result = await client.execute_workflow("call_python", SECRET, id=queue, task_queue=queue)
    assert result == [SECRET.upper(), [255, 1, 0], {"reason": SECRET}]


async def call_rust(client, queue):
    python = f"{queue}-python"
    result = await client.execute_workflow(CallRust.run, args=[queue, SECRET], id=python, task_queue=python)
    assert result == [SECRET * 2, "Declined", f"declined: {SECRET}", True, {"reason": SECRET}]


def output(*argv):
    return subprocess.run(argv, env=servers.CLI_ENV, stdout=subprocess.PIPE, text=True, check=True).stdout


def show(server, workflow_id, *flags):
    return output("temporal", "workflow", "show", "--address", server.address, "-w", workflow_id, *flags)


def cargo(command, *arguments, **variables):
    argv = ["cargo", command, "--workspace", "--locked", *arguments]
    done = subprocess.run(argv, cwd=servers.ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def built():
    cargo("build", "--all-targets")


@pytest.fixture
def codec_address():
    address = free_address()
    host, port = address.split(":")
    with polyglot("codec-server", address, encrypted=True) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex((host, int(port))) == 0:
                    break
            time.sleep(0.02)
        yield address


def test_the_scenarios_pass_on_temporal(tmp_path):
    """`cargo test` runs the same scenarios on Outlast."""
    with servers.temporal(tmp_path) as server:
        arguments = ["--test", "it", "--", "::cache_on", "::cache_off", "--test-threads=6"]
        report = cargo("test", *arguments, TEST_SERVER_ADDRESS=server.address)
        counted = output("temporal", "workflow", "count", "--address", server.address)
    cached, uncached = (re.findall(rf"(\S+)::cache_{state} ... ok", report) for state in ["on", "off"])
    assert cached and sorted(cached) == sorted(uncached)
    assert int(counted.split()[-1]) >= 2 * len(cached)


async def test_each_language_calls_the_other(client, server):
    async with both_workers(client, server.address) as queue:
        await call_python(client, queue)
        await call_rust(client, queue)


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.reads_the_file
async def test_the_store_holds_plaintext_only_without_the_codec(own_server, codec_address, encrypted):
    converter = DataConverter(
        payload_codec=RemoteCodec(codec_address) if encrypted else None,
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
    client = await Client.connect(own_server.address, data_converter=converter)
    async with both_workers(client, own_server.address, encrypted) as queue:
        await call_python(client, queue)
        await call_rust(client, queue)

    # A count moves everything out of the commit log, which is compressed.
    await client.count_workflows()
    files = own_server.store.parent.glob(f"{own_server.store.name}*")
    stored = b"".join(file.read_bytes() for file in files).lower()
    assert queue.encode() in stored
    assert (SECRET.encode() in stored) != encrypted
    assert (SECRET.upper() in show(own_server, queue)) != encrypted
    assert SECRET.upper() in show(own_server, queue, "--codec-endpoint", f"http://{codec_address}")


async def test_the_worker_outlives_the_server(own_server):
    client = await Client.connect(own_server.address)
    async with both_workers(client, own_server.address) as queue:
        await call_python(client, queue)
        await asyncio.to_thread(own_server.restart)
        await call_python(client, queue)


async def test_a_history_saved_by_the_cli_replays(client, server, tmp_path):
    async with both_workers(client, server.address) as queue:
        await call_python(client, queue)
    saved, history = tmp_path / "history.json", show(server, queue, "--output", "json")
    assert json.loads(history)["events"]
    old_style = re.sub(r"EVENT_TYPE_(\w+)", lambda name: name[1].title().replace("_", ""), history)
    changed = history.replace('"reverse"', '"rotate"')
    for data, complaint in [
        (history.encode(), ""),
        (history.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (old_style.encode(), ""),
        (history.encode("utf-16"), ""),
        (b"{}", "no events"),
        (changed.encode(), "has activity `rotate`, but the code asked for activity `reverse`"),
    ]:
        saved.write_bytes(data)
        replay = subprocess.run([EXAMPLES / "polyglot", "replay", saved], capture_output=True, text=True)
        assert replay.returncode == bool(complaint) and complaint in replay.stderr, replay.stderr


@pytest.mark.parametrize(
    ("example", "words"),
    [
        ("approval", "Err(that is no lower)\nit is now 4000 cents\nfinance approved 4000 cents"),
        ("long_activity", "attempt 2 begins at row 50"),
        ("cron", "made report number 1"),
        ("patching", "unordered map in its code.)\ncareful: Ok(())"),
    ],
)
def test_example(server, example, words):
    assert words in output(EXAMPLES / example, server.address)
