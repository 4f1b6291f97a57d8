"""A child's ways out of the sandbox: the host's proxy, and `tcp`."""

import json
import os
import ssl
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
from children import Gateway, child, serving, shared
from harness import PATIENCE_S, WAITING, Env, Project, call, events, wait_until
from mcp_tools import ALLOW_WRITES, DONE, results
from shop import Handler, Server, in_background

KEY = "correct-horse-battery-staple"
GIVEN = "a-password-that-the-child-is-given"
FETCH_READS = 'side_effect = { fetch = "read" }\n'
EITHER_CLIENT = pytest.mark.parametrize("proxy", [True, False], ids=["proxied", "direct"])


class Received(NamedTuple):
    method: str
    path: str
    authorization: list[str]


class Mock(Server):
    """Echoes the credential. `/drop` gives no answer, and `/meet` waits for a second request."""

    def __init__(self, certificates: Path | None = None) -> None:
        super().__init__(0, MockHandler)
        self.received: list[Received] = []
        self.pair = threading.Barrier(2, timeout=PATIENCE_S)
        if certificates:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificates / "api.crt", certificates / "api.key")
            self.socket = tls.wrap_socket(self.socket, server_side=True)
            self.url = f"https://localhost:{self.server_port}"


class MockHandler(Handler):
    server: Mock

    def do_GET(self) -> None:
        self.read_body()
        authorization = self.headers.get_all("Authorization", [])
        self.server.received.append(Received(self.command, self.path, authorization))
        if self.path.startswith("/meet"):
            self.server.pair.wait()
        if self.path != "/drop":
            echo = f"You sent {authorization}"
            self.send_response(200)
            self.send_header("X-Echo", echo)
            self.send_header("Content-Length", str(len(echo)))
            self.end_headers()
            self.wfile.write(echo.encode())

    do_POST = do_DELETE = do_GET


@pytest.fixture(scope="module")
def certificates(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("certificates")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, more in (("ca", ""), ("api", f"{signed} -addext subjectAltName=DNS:localhost")):
        command = f"openssl req -x509 -subj /CN={name} {key} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{command} {more}".split(), cwd=folder, capture_output=True, check=True)
    return folder


@pytest.fixture(scope="module")
def env(certificates: Path) -> Env:
    return {"SSL_CERT_FILE": str(certificates / "ca.crt"), "API_KEY": KEY, "GIVEN": GIVEN}


@pytest.fixture(scope="module")
def api(certificates: Path) -> Iterator[Mock]:
    with in_background(mock := Mock(certificates)):
        yield mock


@pytest.fixture(autouse=True)
def forget_requests(api: Mock) -> None:
    api.received.clear()


@pytest.fixture
def second() -> Iterator[Mock]:
    with in_background(mock := Mock()):
        yield mock


def granted(api: Mock, credential: str = 'bearer_env = "API_KEY"') -> str:
    http = f'http = [{{ origin = "{api.url}", methods = ["GET", "POST"], {credential} }}]\n'
    return child() + http + FETCH_READS


@pytest.fixture(scope="module")
def gateway(
    binary: Path, tmp_path_factory: pytest.TempPathFactory, api: Mock, env: Env
) -> Iterator[Gateway]:
    project = Project(binary, tmp_path_factory.mktemp("project"))
    project.script(granted(api) + 'env = ["GIVEN"]\n' + ALLOW_WRITES, DONE)
    with serving(project, env) as gateway:
        yield gateway


class TestTheKey:
    @EITHER_CLIENT
    @pytest.mark.parametrize(("tool", "method"), [("fetch", "GET"), ("send", "POST")])
    def test_the_api_gets_it_and_its_echo_is_scrubbed(
        self, gateway: Gateway, api: Mock, tool: str, method: str, proxy: bool
    ) -> None:
        outcome = gateway.call(tool, url=f"{api.url}/orders", method=method, proxy=proxy)
        assert outcome["status"] == "ok", outcome
        assert api.received == [(method, "/orders", [f"Bearer {KEY}"])]
        response = bytes.fromhex(json.loads(outcome["content"])).decode()
        assert KEY not in response
        assert response.count("[redacted]") == 2, "in the header and in the body"
        [event] = gateway.requests(outcome)
        assert (event["method"], event["origin"], event["status"]) == (method, api.url, 200)

    def test_it_replaces_a_dummy(self, gateway: Gateway, api: Mock) -> None:
        gateway.succeeds("fetch", url=api.url, headers={"Authorization": "Bearer dummy"})
        assert api.received == [("GET", "/", [f"Bearer {KEY}"])]

    def test_the_child_finds_it_nowhere(self, gateway: Gateway, api: Mock) -> None:
        gateway.succeeds("fetch", url=api.url)
        # The search must cover only the sandbox, and never the machine.
        ours = {os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")}
        assert ours.isdisjoint(gateway.succeeds("namespaces"))
        folders = ["tmp", "run", "etc", str(gateway.project.path.relative_to("/"))]
        patterns = ["proc/*/environ", "proc/*/cmdline", *(f"{it}/**/*" for it in folders)]
        assert gateway.succeeds("search", backwards=KEY[::-1], patterns=patterns) == []

        # The same search finds what the child does have.
        planted = gateway.project.write("shared/planted", GIVEN)
        found = gateway.succeeds("search", backwards=GIVEN[::-1], patterns=patterns)
        assert {"GIVEN", "/proc/self/environ", str(planted)} <= set(found)


class TestRefusals:
    @staticmethod
    def assert_denied(gateway: Gateway, tool: str, url: str, method: str, proxy: bool) -> None:
        outcome = gateway.call(tool, url=url, method=method, proxy=proxy)
        assert (outcome["status"], "403" in outcome["content"]) == ("error", True), outcome
        [event] = gateway.requests(outcome)
        assert event["origin"] == url
        assert event["denied"]

    @pytest.mark.parametrize("scheme", ["http", "https"])
    def test_an_origin_that_is_not_granted(
        self, gateway: Gateway, certificates: Path, scheme: str
    ) -> None:
        with in_background(other := Mock(certificates if scheme == "https" else None)):
            self.assert_denied(gateway, "fetch", other.url, "GET", proxy=True)
            assert "refused" in gateway.fails("fetch", url=other.url, proxy=False)
        assert other.received == []

    @EITHER_CLIENT
    @pytest.mark.parametrize(
        ("tool", "method"),
        [("send", "DELETE"), ("fetch", "POST")],
        ids=["not granted", "during a read"],
    )
    def test_a_method(
        self, gateway: Gateway, api: Mock, tool: str, method: str, proxy: bool
    ) -> None:
        self.assert_denied(gateway, tool, api.url, method, proxy)
        assert api.received == []

    def test_a_request_between_calls(self, gateway: Gateway, api: Mock) -> None:
        gateway.succeeds("fetch_later", url=api.url)
        outcome = gateway.project.write("shared/outcome", "")
        gateway.project.write("shared/go", "")
        assert "403" in wait_until(outcome.read_text, "the request")
        assert api.received == []


# With two children, the API holds each request until the other child's has come.
@pytest.mark.parametrize(("processes", "path"), [(1, "/orders"), (2, "/meet")])
def test_calls_at_once_each_carry_their_own_users_credential(
    project: Project, api: Mock, env: Env, processes: int, path: str
) -> None:
    project.script(granted(api, 'bearer_run = "shop"') + f"processes = {processes}\n", DONE)
    users, rounds = ["ana", "bob"], 5
    with serving(project, env) as gateway, ThreadPoolExecutor() as pool:

        def act(user: str) -> str:
            theirs = gateway.of(user=user, credentials={"shop": f"token-of-{user}"})
            url = f"{api.url}{path}/{user}"
            return "".join(theirs.succeeds("fetch", url=url) for _ in range(rounds))

        responses = bytes.fromhex("".join(pool.map(act, users)))
    assert b"token-of" not in responses
    expected = [("GET", f"{path}/{user}", [f"Bearer token-of-{user}"]) for user in users]
    assert sorted(api.received) == sorted(expected * rounds)


def test_a_request_with_no_answer_fails_a_read_and_leaves_a_write_in_doubt(
    project: Project, api: Mock, env: Env
) -> None:
    url = f"{api.url}/drop"
    project.script(
        granted(api) + ALLOW_WRITES,
        call("fetch", url=url),
        call("send", url=url, method="POST"),
        DONE,
    )
    run = project.json(code=WAITING, env=env)
    assert results(run)[0][0] == "error"
    assert [(it["kind"], it["tool"]) for it in run["waiting"]] == [("in_doubt", "send")]
    assert project.json("resolve", "last", "--happened", env=env)["answer"] == "Done."
    assert [it.method for it in api.received] == ["GET", "POST"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_tcp_opens_just_its_address(project: Project, second: Mock, api: Mock, host: str) -> None:
    address = f"{host}:{second.server_port}"
    project.script(
        child() + f'tcp = ["{address}"]\n' + ALLOW_WRITES,
        call("fetch", url=f"http://{address}/rows", proxy=False),
        call("connect", address=host, port=api.server_port),
        DONE,
    )
    run = project.json()
    named, other = results(run)
    assert (named[0], second.received) == ("ok", [("GET", "/rows", [])])
    assert (other[0], "ConnectionRefusedError" in other[1]) == ("error", True)
    assert events(run, "http_request") == []


def test_a_run_replays_with_no_request_and_no_child(project: Project, api: Mock, env: Env) -> None:
    project.script(
        granted(api),
        call("fetch", url=api.url),
        call("fetch", url=api.url, method="POST"),
        call("send", url=api.url, method="POST"),
        DONE,
    )
    project.run(code=WAITING, env=env)
    run = project.json("approve", "last", env=env)
    assert [status for status, _ in results(run)] == ["ok", "error", "ok"]
    assert [bool(it.get("denied")) for it in events(run, "http_request")] == [False, True, False]
    started = set(shared(project).iterdir())
    assert project.json("replay", run["runId"])["identical"]
    assert [it.method for it in api.received] == ["GET", "POST"]
    assert set(shared(project).iterdir()) == started
