"""Stores that a release has made, with every kind of state in flight. `stores/test_upgrade.py` opens them.

Each release that stores anything new adds a folder, which never changes afterwards:

    OUTLAST=path/to/the/release python -m upgrade fixtures/format-1

| File | Job |
|---|---|
| `cases.py` | Each kind of state: how the release makes it, and how it must go on |
| `expected.py` | What is kept beside the stores: answers, task tokens and the time |
| `sites.py` | Two servers on a clock that the test sets, and their stores as files |
| `survey.py` | All that the API shows of a server, and how two such surveys are compared |
"""

import pytest

pytest.register_assert_rewrite("upgrade.cases", "upgrade.survey")
