"""Workflows that tests of several topics run."""

from temporalio import workflow
from temporalio.exceptions import ApplicationError


@workflow.defn
class Echo:
    @workflow.run
    async def run(self, text: str) -> str:
        return text


@workflow.defn
class Notebook:
    """Collects notes until it is told to close."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.closed = False

    @workflow.run
    async def run(self) -> list[str]:
        await workflow.wait_condition(lambda: self.closed)
        return self.notes

    @workflow.signal
    def note(self, text: str) -> None:
        self.notes.append(text)

    @workflow.update
    def add(self, text: str) -> int:
        self.notes.append(text)
        return len(self.notes)

    @add.validator
    def refuse_empty(self, text: str) -> None:
        if not text:
            raise ApplicationError("the note is empty")

    @workflow.query
    def read(self) -> list[str]:
        return self.notes

    @workflow.signal
    def close(self) -> None:
        self.closed = True
