"""Settings: a mistake is named, an ordinary file is read, and no secret is shown."""

import asyncio
import signal
import subprocess
import tomllib

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.clusters import ALL_ROLES, Cluster, Node
from helpers.commands import run
from helpers.support import eventually

pytestmark = pytest.mark.outlast_only("it has other settings")

SERVE = [servers.OUTLAST, "serve", "--listen=127.0.0.1:0", "--http-listen="]
API_KEY = "outlast_" + "5ec4e7" * 10 + "0000"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(*flags, env=None):
    return tomllib.loads(run(servers.OUTLAST, "config", *flags, env=env))


def refusal_to_serve(*flags, env=None):
    """What a server says as it refuses to start. One that starts all the same is stopped."""
    with subprocess.Popen(
        [*SERVE, *flags],
        env=servers.CLI_ENV | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        first_line = server.stdout.readline()
        if first_line:
            server.kill()
        assert not first_line
        return server.stderr.read()


@pytest.mark.parametrize(
    "key, value, shown",
    [
        ("auth.jwks", "https://ada:hunter2@127.0.0.1/keys", "https://***@127.0.0.1/keys"),
        ("auth.jwks", "https://127.0.0.1/keys?token=hunter2", "https://127.0.0.1/keys?***"),
        ("auth.jwks", "https://ada:hunter2?@127.0.0.1/keys", "https://***"),
        ("auth.jwks", '{"keys": [{"kty": "oct", "k": "hunter2"}]}', "***"),
        ("auth.admin_sha256", "hunter2", "***"),
        (
            "archive_roots",
            "file:///a@b, s3://id:hun/ter,2@old/x,s3://new",
            "file:///a@b, s3://***@old/x,s3://new",
        ),
        ("codec_server", "https://hunter2@127.0.0.1/codec", "https://***@127.0.0.1/codec"),
        ("nexus_callback_url", "https://127.0.0.1/back?key=hunter2", "https://127.0.0.1/back?***"),
        ("tls.key", "-----BEGIN PRIVATE KEY-----\nhunter2", "***"),
        ("replication.api_key_file", API_KEY, "***"),
    ],
)
def test_config_shows_no_secret(key, value, shown):
    found = config("--set", f"{key}={value}")
    for part in key.split("."):
        found = found[part]
    assert found == shown


def test_an_error_shows_no_key_that_was_given_in_place_of_its_file():
    error = refusal_to_serve(f"--set=replication.api_key_file={API_KEY}")
    assert "replication.api_key_file" in error and API_KEY not in error
    run(servers.OUTLAST, "secure", "secrets")
    error = refusal_to_serve("--secure=secrets", "--set=tls.key=-----BEGIN PRIVATE KEY-----\nhunter2")
    assert "cannot read" in error and "hunter2" not in error


@pytest.mark.parametrize(
    "variable, value, advice",
    [
        ("OUTLAST_DATABASE_URL", "postgres://ada:hunter2@127.0.0.1:1/outlast", "OUTLAST_STORE?"),
        ("OUTLAST_PORT", "7000", "outlast config"),
        ("OUTLAST_PASSWORD", "hunter2", "outlast config"),
    ],
)
def test_an_unknown_variable_stops_the_server(tmp_path, variable, value, advice):
    error = refusal_to_serve(env={variable: value})
    assert variable in error and advice in error and "hunter2" not in error
    assert not list(tmp_path.iterdir())


def test_the_variables_of_kubernetes_and_of_other_commands_are_left_alone():
    env = {"OUTLAST_FROM": "a.db", "OUTLAST_TO": "b.db", "OUTLAST_STORE": "c.db"}
    for service in ("OUTLAST", "OUTLAST_DB", "OUTLAST_STORE", "OUTLAST_HTTP"):
        links = {"SERVICE_HOST": "192.0.2.1", "SERVICE_PORT": "7233", "SERVICE_PORT_GRPC_WEB": "7233"}
        links |= {"PORT": "tcp://192.0.2.1:7233", "PORT_7233_TCP": "tcp://192.0.2.1:7233"}
        links |= {
            "PORT_7233_TCP_PROTO": "tcp",
            "PORT_7233_TCP_PORT": "7233",
            "PORT_7233_TCP_ADDR": "192.0.2.1",
        }
        env |= {f"{service}_{name}": value for name, value in links.items()}
    assert config(env=env) == config("--store=c.db")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_as_editors_save_it(tmp_path, encoding):
    text = 'store = "données.db"\nhttp_hosts = ["a.test", "b.test"]\n[limits]\nsignals = 5\n'
    (tmp_path / "outlast.toml").write_text(text, encoding=encoding, newline="\r\n")
    found = config("--config=outlast.toml")
    assert (found["store"], found["http_hosts"], found["limits"]["signals"]) == (
        "données.db",
        "a.test,b.test",
        5,
    )


def test_another_encoding_is_refused_only_where_it_would_change_a_value(tmp_path):
    (tmp_path / "comment.toml").write_text('# Données\nstore = "a.db"', encoding="cp1252")
    assert config("--config=comment.toml")["store"] == "a.db"
    (tmp_path / "value.toml").write_text('store = "données.db"', encoding="cp1252")
    assert "store is not UTF-8" in run(servers.OUTLAST, "config", "--config=value.toml", status=1)


def test_an_empty_value_neither_quietens_the_log_nor_turns_security_off():
    assert "log_level must be" in refusal_to_serve(env={"OUTLAST_LOG_LEVEL": ""})
    assert "--secure" in refusal_to_serve("--secure=")


def test_a_payload_limit_above_the_request_limit_stops_the_server(tmp_path):
    error = refusal_to_serve("--set=limits.payload_bytes=8000000")
    assert "limits.payload_bytes (8000000) is above limits.request_bytes (4194304)" in error
    checked = subprocess.run(
        [servers.OUTLAST, "config", "--set=limits.payload_bytes=8000000"], capture_output=True, text=True
    )
    assert checked.returncode == 1 and "is above limits.request_bytes" in checked.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("threads", [0, 1025])
def test_config_refuses_the_threads_that_the_server_would(threads):
    assert "from 1 to 1024" in refusal_to_serve(f"--set=threads={threads}")
    checked = subprocess.run(
        [servers.OUTLAST, "config", f"--set=threads={threads}"], capture_output=True, text=True
    )
    assert checked.returncode == 1 and "from 1 to 1024" in checked.stderr


async def test_cluster_status_shows_the_limits_on_which_nodes_differ(tmp_path, postgres):
    url = postgres.fresh()
    with Cluster(tmp_path, url, [ALL_ROLES]) as cluster:
        assert len(cluster.status()) == 3
        with Node(tmp_path, url, ALL_ROLES, {"limits.signals": 5}) as odd:
            expected = [["limits.signals", cluster.nodes[0].peer, "10000"], ["limits.signals", odd.peer, "5"]]
            await eventually(
                lambda: asyncio.to_thread(cluster.status), lambda it: it[3:] == [sorted(expected)]
            )
            assert "Limits that differ" in (await cluster.fetch("/ui/default/nodes"))[1]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
async def test_a_signal_to_reload_is_logged_and_ends_nothing(tmp_path, name):
    with servers.outlast(tmp_path) as server:
        server.process.send_signal(signal.Signals[name])

        async def has_noticed():
            return name in server.log.read_text() or server.process.poll() is not None

        await eventually(has_noticed)
        assert server.process.poll() is None
        assert (await (await Client.connect(server.address)).count_workflows()).count == 0


@pytest.mark.parametrize(
    "settings, permits",
    [
        (["threads=1"], 32),
        (["threads=4"], 128),
        (["limits.namespace_calls_at_once=5", "threads=4"], 5),
        (["threads=4", "limits.namespace_calls_at_once=5"], 5),
    ],
)
def test_admission_permits_follow_the_threads_unless_they_are_set(settings, permits):
    assert (
        config(*(f"--set={setting}" for setting in settings))["limits"]["namespace_calls_at_once"] == permits
    )
