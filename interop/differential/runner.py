"""Plays many seeds at once on a reference server and a candidate, and sums up what differed."""

import ast
import asyncio
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import grpc
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, OperatorServiceStub

from .driver import NAMESPACE
from .inputs import KEYWORD
from .steps import Sequence
from .transcript import Difference

Transcripts = dict[int, list[str]]


class Cache:
    """Reference transcripts, in a subfolder named after the code that decides their content."""

    def __init__(self, folder: Path) -> None:
        names = ("driver.py", "inputs.py", "steps.py", "transcript.py")
        code = "".join(ast.dump(ast.parse(Path(__file__).with_name(name).read_text())) for name in names)
        self._folder = folder / hashlib.sha256(code.encode()).hexdigest()[:12]
        self._folder.mkdir(parents=True, exist_ok=True)

    def load(self, seeds: Iterable[int]) -> Transcripts:
        files = {seed: self._folder / f"{seed}.txt" for seed in seeds}
        return {seed: file.read_text().splitlines() for seed, file in files.items() if file.exists()}

    def save(self, transcripts: Transcripts) -> None:
        for seed, lines in transcripts.items():
            if not lines[-1].startswith("stuck"):
                (self._folder / f"{seed}.txt").write_text("\n".join(lines) + "\n")


async def play(address: str, seeds: Iterable[int], jobs: int, expected: Transcripts) -> Transcripts:
    """With nothing `expected` the server is the reference, and a stuck seed gets three tries.

    An overloaded Temporal can drop the updates that it holds in memory.
    """
    slots = asyncio.Semaphore(jobs)
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        attributes = {KEYWORD: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
        request = AddSearchAttributesRequest(namespace=NAMESPACE, search_attributes=attributes)
        try:
            await OperatorServiceStub(channel).AddSearchAttributes(request, timeout=30)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise

        async def one(seed: int) -> tuple[int, list[str]]:
            async with slots:
                for _ in range(1 if expected else 3):
                    lines = await Sequence(channel, seed).play(expected.get(seed))
                    if not lines[-1].startswith("stuck"):
                        break
                return seed, lines

        return dict(await asyncio.gather(*map(one, seeds)))


def grouped(differences: Iterable[Difference]) -> str:
    """The shortest example of each kind of difference, then the kinds, commonest first."""
    groups: defaultdict[str, list[Difference]] = defaultdict(list)
    for difference in differences:
        groups[difference.kind].append(difference)
    kinds = sorted(groups.values(), key=len, reverse=True)
    examples = [min((d.report for d in kind), key=len) + "\n" for kind in kinds]
    counts = [f"{len(kind):4} x {kind[0].kind}  (seeds {[d.seed for d in kind[:5]]})" for kind in kinds]
    return "\n".join(examples + counts)


def reached(transcripts: Transcripts) -> str:
    """In how many seeds each event type appeared."""
    seeds = Counter(
        name
        for lines in transcripts.values()
        for name in {line.split()[-1] for line in lines if line.startswith("event ")}
    )
    return ", ".join(f"{name} {count}" for name, count in sorted(seeds.items()))
