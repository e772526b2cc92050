"""Compares a candidate server with a reference. Run `python -m differential` in interop/."""

import argparse
import asyncio
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import servers

from .runner import Cache, Transcripts, grouped, play, reached
from .transcript import compare

FRESH = {"outlast": servers.outlast, "temporal": servers.temporal}


def play_on(server: str, seeds: list[int], jobs: int, expected: Transcripts) -> Transcripts:
    with ExitStack() as stack:
        if server in FRESH:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            server = stack.enter_context(FRESH[server](folder)).address
        return asyncio.run(play(server, seeds, jobs, expected))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    where = "host:port, or outlast or temporal for a fresh server (default: %(default)s)"
    parser.add_argument("--reference", default="temporal", help=where)
    parser.add_argument("--candidate", default="outlast", help=where)
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds to play")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=16, help="seeds played at once")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the reference's transcripts")
    parser.add_argument("--fill", action="store_true", help="fill the cache and compare nothing")
    args = parser.parse_args()
    if args.seeds < 1 or args.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if args.fill and not args.cache:
        parser.error("--fill needs --cache")

    seeds = list(range(args.first, args.first + args.seeds))
    cache = Cache(args.cache) if args.cache else None
    expected = cache.load(seeds) if cache else {}
    if missing := [seed for seed in seeds if seed not in expected]:
        expected |= play_on(args.reference, missing, args.jobs, {})
        if cache:
            cache.save(expected)
    actual = expected if args.fill else play_on(args.candidate, seeds, args.jobs, expected)

    differences = [found for seed in seeds if (found := compare(seed, expected[seed], actual[seed]))]
    print(grouped(differences))
    print(f"\nSeeds that reached each event type: {reached(actual)}")
    print(f"\n{len(differences)} of {len(seeds)} seeds {'are stuck' if args.fill else 'differ'}")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
