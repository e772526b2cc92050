"""The order example, interrupted as its reader is invited to."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from signal import SIG_DFL, SIGINT, SIGKILL, signal

import pytest
from temporalio.client import Client

from helpers.by_hand import Hand
from helpers.servers import ROOT


@asynccontextmanager
async def order_program(address):
    argv = [sys.executable, ROOT / "examples/python/order.py", "--address", address, "--sleep", "3"]
    # A shell's background job ignores SIGINT, and its children would too.
    program = await asyncio.create_subprocess_exec(
        *argv, stdout=PIPE, stderr=PIPE, preexec_fn=lambda: signal(SIGINT, SIG_DFL)
    )
    try:
        yield program
    finally:
        if program.returncode is None:
            program.kill()
            await program.wait()


async def output_of(program):
    out, errors = await program.communicate()
    assert b"Traceback" not in errors, errors.decode()
    return out.decode().splitlines()


@pytest.mark.parametrize(
    ("to_program", "to_server"), [(SIGINT, None), (SIGKILL, SIGKILL), (None, SIGINT), (None, SIGKILL)]
)
async def test_an_interrupted_order_resumes_without_a_second_charge(own_server, to_program, to_server):
    hand = Hand(await Client.connect(own_server.address), "order-1")
    async with order_program(own_server.address) as program:
        assert (await program.stdout.readline()).startswith(b"Placed order-1.")
        await hand.event("TimerStarted")
        if to_program:
            program.send_signal(to_program)
            assert await program.wait() != 0
        if to_server:
            own_server.process.send_signal(to_server)
            await asyncio.to_thread(own_server.process.wait)
            own_server.start()
        first = await output_of(program)
    async with order_program(own_server.address) as program:
        second = await output_of(program)
        assert program.returncode == 0

    charged, confirmed = "Charged the card for order-1.", "Sent the confirmation for order-1."
    assert [line for line in first + second if line in (charged, confirmed)] == [charged, confirmed]
    assert (second[0], second[-1]) == ("Found order-1, placed earlier.", "order-1 is complete.")
