"""URLs, variables and certificates mean to Outlast what they mean to `psql` and `mysql`."""

import os
import shutil
import subprocess
import time

import pytest

from helpers import servers
from helpers.databases import PASSWORD, USER, MySql, Postgres, find
from helpers.replicas import wait_until
from helpers.support import running

pytestmark = pytest.mark.outlast_only("these are Outlast's own stores")

AUTHORITY, NO_AUTHORITY = "basicConstraints=critical,CA:TRUE", "basicConstraints=CA:FALSE"
LOCALHOST = "subjectAltName=DNS:localhost"
# Each has a common name, an issuer and extensions. Without extensions it is of X.509 v1.
CERTIFICATES = {
    "root": ("root", None, [AUTHORITY]),
    "impostor": ("root", None, [AUTHORITY]),
    "middle": ("middle", "root", [AUTHORITY]),
    "fenced": ("fenced", "root", [AUTHORITY, "nameConstraints=permitted;DNS:example.com"]),
    "usual": ("server", "root", [NO_AUTHORITY, LOCALHOST]),
    "v1": ("localhost", "root", []),
    "v1_by_middle": ("localhost", "middle", []),
    "v1_by_impostor": ("localhost", "impostor", []),
    "by_fenced": ("localhost", "fenced", [NO_AUTHORITY, LOCALHOST]),
    "v1_by_usual": ("localhost", "usual", []),
    "v1_elsewhere": ("elsewhere", "root", []),
    "v1_by_elsewhere": ("localhost", "v1_elsewhere", []),
    "v1_expired": ("localhost", "root", []),
    "self_signed": ("localhost", None, [AUTHORITY]),
    "self_signed_too": ("localhost", None, [AUTHORITY]),
    "common_name_only": ("localhost", "root", [NO_AUTHORITY]),
    "named_elsewhere": ("localhost", "root", [NO_AUTHORITY, "subjectAltName=DNS:elsewhere"]),
    "for_clients": ("localhost", "root", [NO_AUTHORITY, "extendedKeyUsage=clientAuth"]),
    "client": ("certified", "root", []),
}
# The server's certificate, the one that the client trusts, and the most that then succeeds.
CASES = [
    ("usual", "root", "name"),
    ("v1", "root", "name"),
    ("v1_by_middle", "root", "name"),
    ("self_signed", "self_signed", "name"),
    ("common_name_only", "root", "name"),
    ("v1_elsewhere", "root", "authority"),
    ("named_elsewhere", "root", "authority"),
    ("v1_by_impostor", "root", "encryption"),
    ("by_fenced", "root", "encryption"),
    ("v1_by_usual", "root", "encryption"),
    ("v1_by_elsewhere", "root", "encryption"),
    ("v1_expired", "root", "encryption"),
    ("self_signed", "self_signed_too", "encryption"),
    ("for_clients", "root", "encryption"),
]
# MySQL does not serve these.
UNSOUND = ["by_fenced", "v1_by_usual", "v1_by_elsewhere", "v1_expired"]
CHECKS = ["encryption", "authority", "name"]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with NAME.key, NAME.crt, and NAME.chain that has the issuers too."""
    folder = tmp_path_factory.mktemp("certificates")

    def openssl(line):
        subprocess.run([find("openssl"), *line.split()], cwd=folder, check=True, capture_output=True)

    for name, (subject, issuer, extensions) in CERTIFICATES.items():
        key = "rsa:2048" if name == "v1" else "ec -pkeyopt ec_paramgen_curve:P-256"
        openssl(f"req -new -nodes -newkey {key} -subj /CN={subject} -keyout {name}.key -out request")
        (folder / "extensions").write_text("\n".join(extensions))
        signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else f"-signkey {name}.key"
        facts = f"-days {0 if name == 'v1_expired' else 2} {'-extfile extensions' if extensions else ''}"
        openssl(f"x509 -req -in request {signer} {facts} -out {name}.crt")
        above = (folder / f"{issuer}.chain").read_text() if issuer else ""
        (folder / f"{name}.chain").write_text((folder / f"{name}.crt").read_text() + above)
    # Until then, the certificate of no days has not expired.
    time.sleep(1)
    return folder


def with_store(kind, tmp_path_factory):
    for database in running(kind):
        with servers.outlast(tmp_path_factory.mktemp("server"), url=database.fresh()):
            pass
        yield database


@pytest.fixture(scope="module")
def postgres(tmp_path_factory, certificates):
    def new():
        return Postgres("-k", ".", "--ssl_ca_file=../ca.crt")

    for database in with_store(new, tmp_path_factory):
        database.sql("CREATE USER certified SUPERUSER")
        rules = "hostssl all certified all cert\nhost all all all password\nlocal all all password\n"
        (database.folder / "data/pg_hba.conf").write_text(rules)
        shutil.copyfile(certificates / "root.crt", database.folder / "ca.crt")
        yield database


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    for database in with_store(MySql, tmp_path_factory):
        database.sql("CREATE USER certified REQUIRE X509; GRANT ALL ON *.* TO certified")
        database.sql(
            f"CREATE USER secured IDENTIFIED BY '{PASSWORD}' REQUIRE SSL; GRANT ALL ON *.* TO secured"
        )
        yield database


def present(database, chain, key, issuers=None):
    shutil.copyfile(chain, database.folder / "server.crt")
    shutil.copyfile(key, database.folder / "server.key")
    if isinstance(database, Postgres):
        loaded_at = database.sql("SELECT pg_conf_load_time()")
        database.sql("SELECT pg_reload_conf()")
        wait_until(database, f"pg_conf_load_time() > '{loaded_at}'")
    else:
        # Forgetting the cached passwords makes the next login the longer kind.
        database.sql(f"SET GLOBAL ssl_ca = '{issuers or chain}'; ALTER INSTANCE RELOAD TLS; FLUSH PRIVILEGES")


def run(argv, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"} | variables
    return subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=60)


def refusal(url, **variables):
    """Empty, if Outlast reads the store."""
    ended = run([servers.OUTLAST, "check", "--store", url], **variables)
    assert ("runs match" in ended.stdout) != bool(ended.returncode) and PASSWORD not in ended.stderr
    return ended.stderr if ended.returncode else ""


def url_of(database, options, login=f"{USER}:{PASSWORD}"):
    return f"{database.scheme}://{login}@localhost:{database.port}/fresh_1?{options}"


@pytest.mark.parametrize(("name", "trusted", "most"), CASES)
def test_postgres_certificates_are_judged_as_psql_does(postgres, certificates, name, trusted, most):
    present(postgres, certificates / f"{name}.chain", certificates / f"{name}.key")
    for check, mode in zip(CHECKS, ["require", "verify-ca", "verify-full"], strict=True):
        root = "" if check == "encryption" else f"&sslrootcert={certificates}/{trusted}.crt"
        url, is_right = url_of(postgres, f"sslmode={mode}{root}"), CHECKS.index(check) <= CHECKS.index(most)
        assert (run([find("psql"), "-Xc", "SELECT 1", url]).returncode == 0) == is_right, mode
        why = refusal(url)
        assert why == "" if is_right else "certificate" in why, (mode, why)


def assert_judged_as_mysql_does(mysql, trusted, most):
    login = f"--no-defaults --protocol=tcp -h localhost -P {mysql.port} -u {USER} -p{PASSWORD}".split()
    for check, mode in zip(CHECKS, ["REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"], strict=True):
        options = [f"ssl-mode={mode}", *([] if check == "encryption" else [f"ssl-ca={trusted}"])]
        is_right, why = CHECKS.index(check) <= CHECKS.index(most), refusal(url_of(mysql, "&".join(options)))
        ended = run([mysql.client, *login, *(f"--{option}" for option in options), "-e", "SELECT 1"])
        assert (ended.returncode == 0) == is_right, (mode, ended.stderr)
        assert why == "" if is_right else "certificate" in why, (mode, why)


@pytest.mark.parametrize(("name", "trusted", "most"), [it for it in CASES if it[0] not in UNSOUND])
def test_mysql_certificates_are_judged_as_mysql_does(mysql, certificates, name, trusted, most):
    present(mysql, certificates / f"{name}.chain", certificates / f"{name}.key")
    assert_judged_as_mysql_does(mysql, certificates / f"{trusted}.crt", most)


def test_the_certificate_that_mysql_makes_for_itself_serves(mysql, tmp_path):
    made = mysql.folder / "data"
    present(mysql, made / "server-cert.pem", made / "server-key.pem", made / "ca.pem")
    assert_judged_as_mysql_does(mysql, made / "ca.pem", "authority")
    url = mysql.fresh() + f"?ssl-mode=VERIFY_CA&ssl-ca={made}/ca.pem"
    with servers.outlast(tmp_path, url=url):
        pass
    assert "Access denied" in refusal(url.replace(PASSWORD, "wrong"))


def test_a_version_1_certificate_serves_over_tls_1_2(postgres, certificates):
    postgres.sql("ALTER SYSTEM SET ssl_max_protocol_version = 'TLSv1.2'")
    try:
        for name in "v1", "v1_by_middle":
            present(postgres, certificates / f"{name}.chain", certificates / f"{name}.key")
            assert refusal(url_of(postgres, f"sslrootcert={certificates}/root.crt")) == ""
    finally:
        postgres.sql("ALTER SYSTEM RESET ssl_max_protocol_version")


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_client_certificate_logs_in(request, certificates, kind):
    database = request.getfixturevalue(kind)
    present(database, certificates / "usual.chain", certificates / "usual.key")
    url = url_of(database, f"sslrootcert={certificates}/root.crt", login="certified")
    assert refusal(url) != ""
    assert refusal(f"{url}&sslcert={certificates}/client.crt&sslkey={certificates}/client.key") == ""


def test_postgres_is_never_checked_less_than_its_url_asks(postgres, certificates):
    present(postgres, certificates / "usual.chain", certificates / "usual.key")
    for options in [
        "sslrootcert=system&sslmode=require",
        "sslmode=require&sslrootcert=system",
        "sslrootcert=system&sslmode=disable",
        "sslmode=verify-full&sslmode=require",
    ]:
        url = url_of(postgres, options)
        assert "BadSignature" in refusal(url, SSL_CERT_FILE=f"{certificates}/impostor.crt"), options
        assert refusal(url, SSL_CERT_FILE=f"{certificates}/root.crt") == "", options
    url = url_of(postgres, f"sslrootcert={certificates}/impostor.crt")
    assert "UnknownIssuer" in refusal(url, PGSSLMODE="disable")
    place = {"PGHOST": "localhost", "PGPORT": str(postgres.port)}
    hostless = f"postgres://{USER}:{PASSWORD}@/fresh_1"
    assert "sslcrl" in refusal(f"{hostless}?sslmode=require", PGSSLCRL="revoked.crl", **place)

    present(postgres, certificates / "named_elsewhere.chain", certificates / "named_elsewhere.key")
    root = f"sslrootcert={certificates}/root.crt"
    for url in url_of(postgres, root), f"{hostless}?{root}":
        assert "not valid for name" in refusal(url, PGSSLMODE="require", **place)
    # The system's authorities are held to the rules of the web.
    present(postgres, certificates / "v1.chain", certificates / "v1.key")
    url = url_of(postgres, "sslrootcert=system")
    assert "certificate" in refusal(url, SSL_CERT_FILE=f"{certificates}/root.crt")


def test_a_url_that_names_a_host_takes_only_its_password_from_outside(postgres, certificates, tmp_path):
    present(postgres, certificates / "usual.chain", certificates / "usual.key")
    (tmp_path / ".postgresql").mkdir()
    shutil.copy(certificates / "impostor.crt", tmp_path / ".postgresql/root.crt")
    passwords = tmp_path / ".pgpass"
    passwords.write_text(f"*:*:*:*:{PASSWORD}\n")
    passwords.chmod(0o600)
    for_psql = {
        "PGOPTIONS": "-c search_path=other",
        "PGHOSTADDR": "none",
        "PGTARGETSESSIONATTRS": "standby",
        "PGSSLROOTCERT": f"{certificates}/impostor.crt",
        "PGSSLCRL": "revoked.crl",
        "PGREQUIREAUTH": "none",
    }
    url = url_of(postgres, "sslmode=require", login=USER)
    for password in {"HOME": str(tmp_path)}, {"PGPASSFILE": str(passwords)}, {"PGPASSWORD": PASSWORD}:
        assert refusal(url, **for_psql, **password) == ""
    # The socket's name has the port, and nothing listens in this folder.
    sockets = f"postgres://{USER}@/fresh_1?host={tmp_path}/a&host={tmp_path}/b"
    why = refusal(sockets, PGPORT=str(postgres.port))
    assert f"{tmp_path}/a:5432: " in why and f"{tmp_path}/b:5432: " in why


def test_mysql_is_never_checked_less_than_its_url_asks(mysql, certificates):
    def secured(options):
        return refusal(
            url_of(mysql, options, f"secured:{PASSWORD}"), SSL_CERT_FILE=f"{certificates}/impostor.crt"
        )

    present(mysql, certificates / "named_elsewhere.chain", certificates / "named_elsewhere.key")
    root = f"ssl-ca={certificates}/root.crt"
    assert "Access denied" in secured("")
    assert "BadSignature" in secured("require_ssl=true")
    assert secured("require_ssl=true&verify_ca=false") == ""
    assert secured("require_ssl=true&ssl-mode=DISABLED") == ""
    assert secured(f"require_ssl=true&verify_identity=false&{root}") == ""
    assert "not valid for name" in secured(f"verify_identity=true&ssl-mode=REQUIRED&{root}")
    assert refusal(url_of(mysql, "", login=USER), MYSQL_PWD=PASSWORD) == ""


def test_postgres_is_reached_over_a_socket(postgres, tmp_path):
    folder = postgres.folder / "data"
    escaped = str(folder).replace("/", "%2F")
    assert refusal(f"postgres://{USER}:{PASSWORD}@{escaped}:{postgres.port}/fresh_1?sslmode=require") == ""
    with servers.outlast(
        tmp_path, url=f"postgres://{USER}:{PASSWORD}@/fresh_1?host={folder}&port={postgres.port}"
    ):
        pass


def test_what_the_url_leaves_out_comes_from_the_environment(postgres, certificates, tmp_path):
    url = url_of(postgres, "", login=USER)
    assert "password" in refusal(url)
    assert refusal(url, PGPASSWORD=PASSWORD) == ""
    assert refusal(url_of(postgres, ""), PGPASSWORD="wrong", PGPORT="none", PGUSER="nobody") == ""

    place = {"PGHOST": "localhost", "PGPORT": str(postgres.port), "PGUSER": USER, "PGDATABASE": "fresh_1"}
    passwords = tmp_path / ".pgpass"
    passwords.write_text(
        f"# ours\nlocalhost:*:other:*:wrong\nlocalhost:{postgres.port}:*:{USER}:{PASSWORD}\n"
    )
    passwords.chmod(0o644)
    assert "password missing" in refusal("postgres://", HOME=str(tmp_path), **place)
    passwords.chmod(0o600)
    assert refusal("postgres://", HOME=str(tmp_path), **place) == ""

    present(postgres, certificates / "v1.chain", certificates / "v1.key")
    place |= {"PGPASSFILE": str(passwords), "PGSSLMODE": "require"}
    assert "UnknownIssuer" in refusal("postgres://", PGSSLROOTCERT=f"{certificates}/impostor.crt", **place)
    (tmp_path / ".postgresql").mkdir()
    shutil.copy(certificates / "impostor.crt", tmp_path / ".postgresql/root.crt")
    assert "UnknownIssuer" in refusal("postgres://", HOME=str(tmp_path), **place)
