"""What the acceptance tests share. It holds no test, and no test module imports another.

Start with `servers.py`, which runs a server, `by_hand.py`, which plays a worker with raw calls, and
`support.py`. The fixtures that tests share are in `conftest.py`, a folder above.
"""
