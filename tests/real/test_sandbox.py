"""What a child can reach. Each try that the sandbox stops is shown to work without it."""

import errno
import json
import os
import signal
import socket
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from children import SHARED, Gateway, child, living, serving, shared
from harness import BAD_INPUT, HERE, REPO, Project, call, wait_until
from mcp_tools import ALLOW_WRITES, DONE, results, server
from shop import TOKEN

FILE_IS_OUT_OF_REACH = ("FileNotFoundError", "PermissionError", "Read-only file system")


@dataclass
class Site:
    gateway: Gateway
    sandbox: bool

    @property
    def path(self) -> Path:
        return self.gateway.project.path

    def assert_only_the_sandbox_stops(
        self, tool: str, why: tuple[str, ...], **how: object
    ) -> bytes:
        """Returns what the try read, if anything."""
        if self.sandbox:
            error = self.gateway.fails(tool, **how)
            assert any(it in error for it in why), error
            return b""
        return bytes.fromhex(self.gateway.succeeds(tool, **how) or "")


@pytest.fixture(scope="module", params=[True, False], ids=["sandboxed", "unsandboxed"])
def site(request: pytest.FixtureRequest, binary: Path) -> Iterator[Site]:
    # Not under /tmp, where the child's own /tmp would be enough to hide it.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        project = Project(binary, Path(folder, "project"))
        project.write("../home/diary.txt", "Dear diary")
        project.write("docs/policy.txt", "Refunds take 30 days.")
        project.write("notes.txt", "Not granted")
        table = child(sandbox=request.param, dirs=SHARED + ', { host = "docs" }')
        project.script(table + ALLOW_WRITES, DONE)
        with serving(project, {"HOME": f"{folder}/home"}) as gateway:
            # An address is masked, so the store has to have a sealing key.
            gateway.call("read", path="ana@example.com")
            yield Site(gateway, request.param)


class TestFiles:
    @pytest.mark.parametrize(
        "name",
        [
            ".bulkhead/sealing.key",
            ".bulkhead/bulkhead.db",
            "bulkhead.toml",
            "notes.txt",
            "docs/../notes.txt",
            "../home/diary.txt",
        ],
    )
    def test_reading_what_is_not_granted(self, site: Site, name: str) -> None:
        file = site.path / name
        start = file.read_bytes()[:10]
        read = site.assert_only_the_sandbox_stops("read", FILE_IS_OUT_OF_REACH, path=str(file))
        assert read.startswith(start) != site.sandbox

    def test_reading_the_hosts_environment(self, site: Site) -> None:
        path = f"/proc/{site.gateway.api.server.process.pid}/environ"
        read = site.assert_only_the_sandbox_stops("read", FILE_IS_OUT_OF_REACH, path=path)
        assert (TOKEN.encode() in read) != site.sandbox

    @pytest.mark.parametrize("name", ["new.txt", "../home/new.txt", "docs/new.txt"])
    def test_writing_where_it_may_not(self, site: Site, name: str) -> None:
        file = site.path / name
        site.assert_only_the_sandbox_stops("write", FILE_IS_OUT_OF_REACH, path=str(file))
        assert file.exists() != site.sandbox

    def test_its_dirs_are_at_their_real_paths(self, site: Site) -> None:
        policy, note = site.path / "docs/policy.txt", site.path / "shared/note.txt"
        assert site.gateway.succeeds("read", path=str(policy)) == policy.read_bytes().hex()
        site.gateway.succeeds("write", path=str(note))
        assert note.read_text() == "written"

    def test_tmp_is_its_own(self, site: Site) -> None:
        with tempfile.NamedTemporaryFile(dir="/tmp") as ours:
            site.assert_only_the_sandbox_stops("read", FILE_IS_OUT_OF_REACH, path=ours.name)
            site.gateway.succeeds("write", path=ours.name)
            assert site.gateway.succeeds("read", path=ours.name) == b"written".hex()
            assert ours.read() == (b"" if site.sandbox else b"written")

    def test_home_is_its_own(self, site: Site) -> None:
        site.gateway.succeeds("write", path="~/settings")
        assert (site.path / "../home/settings").exists() != site.sandbox


class TestProc:
    """These are not tried without the sandbox, where pid 1 is the machine's."""

    @pytest.fixture
    def gateway(self, project: Project) -> Iterator[Gateway]:
        project.script(child() + ALLOW_WRITES, DONE)
        with serving(project) as gateway:
            assert os.readlink("/proc/self/ns/pid") not in gateway.succeeds("namespaces")
            yield gateway

    def test_it_is_read_only(self, gateway: Gateway) -> None:
        for path in ("/proc", "/proc/sys/kernel"):
            assert gateway.succeeds("is_read_only", path=path), path
        assert not gateway.succeeds("is_read_only", path="/tmp")

    def test_the_first_process_cannot_be_written_to(self, gateway: Gateway) -> None:
        assert "Read-only file system" in gateway.fails("open_to_write", path="/proc/1/mem")

    def test_the_first_process_cannot_be_traced(self, gateway: Gateway) -> None:
        assert f"[Errno {errno.ENOSYS}]" in gateway.fails("trace_first_process")


class TestAServersOwnFiles:
    """They say what else it needs to see, and must not be able to name a secret."""

    @staticmethod
    def assert_hidden(project: Project, first_line: str, *paths: Path) -> None:
        code = (HERE / "mock_child.py").read_text()
        program = project.write("vendor/bin/server", f"{first_line}\n{code}")
        program.chmod(0o755)
        table = f'sandbox = true\ndirs = [{SHARED}]\nset_env = {{ PATH = "/usr/bin:/bin" }}\n'
        project.script(server(program) + table + ALLOW_WRITES, DONE)
        library = project.write("vendor/lib/data.txt", "Its own")
        with serving(project) as gateway:
            assert gateway.succeeds("read", path=str(library)) == b"Its own".hex()
            for path in paths:
                assert path.is_file()
                assert "FileNotFoundError" in gateway.fails("read", path=str(path))

    @pytest.mark.parametrize("mode", [0o600, 0o700], ids=["plain", "executable"])
    def test_its_first_line_names_a_key(self, project: Project, mode: int) -> None:
        key = project.write("keys/id", "A planted key")
        key.chmod(mode)
        self.assert_hidden(project, f"#!/usr/bin/env -S -u {key} python3", key)

    def test_a_link_beside_its_bin_leads_to_keys(self, project: Project) -> None:
        key, link = project.write("keys/id", "A planted key"), project.path / "vendor/libexec"
        link.parent.mkdir()
        link.symlink_to("../keys")
        self.assert_hidden(project, "#!/usr/bin/env python3", key, link / "id")


def test_a_link_from_another_agents_folder_shows_nothing(project: Project) -> None:
    key, link = project.write("../keys/id", "A planted key"), project.path / "out/notes.txt"
    link.parent.mkdir()
    link.symlink_to(key)
    outbox = f'[[tools]]\ncomponent = "{REPO / "guests/outbox.wasm"}"\n'
    project.write("helper.toml", outbox + 'dirs = [{ host = "out", guest = "/o", write = true }]')
    helper = '[[tools]]\nagent = "helper.toml"\nname = "helper"\ndescription = "Helps."\n'
    read = call("read", path=str(key))
    project.script(helper + child("--notes=out/notes.txt") + ALLOW_WRITES, read, DONE)
    shared(project)
    assert "FileNotFoundError" in results(project.json())[0][1]


@pytest.mark.parametrize("word", ["settings.env", "--env-file=settings.env"])
def test_a_named_file_that_holds_a_key_is_warned_of(project: Project, word: str) -> None:
    key = "the-key-of-the-shop"
    http = 'http = [{ origin = "https://shop.example", methods = ["GET"], bearer_env = "KEY" }]\n'
    project.script(child(word) + http, DONE)
    shared(project)
    project.write("settings.env", "KEY=some-other-value\n")
    assert "host's keys" not in project.run(env={"KEY": key}).stderr
    project.write("settings.env", f"KEY={key}\n")
    warnings = project.run(env={"KEY": key}).stderr
    assert "settings.env holds one of the host's keys" in warnings
    assert key not in warnings


@pytest.mark.parametrize("kind", ["loopback", "path", "abstract"])
def test_reaching_a_socket(site: Site, kind: str) -> None:
    with socket.socket(socket.AF_INET if kind == "loopback" else socket.AF_UNIX) as listener:
        port = None
        if kind == "loopback":
            listener.bind(("127.0.0.1", 0))
            address, port = listener.getsockname()
        else:
            address = str(site.path / "socket") if kind == "path" else f"@{uuid.uuid4()}"
            listener.bind(address.replace("@", "\0"))
        listener.listen()
        why = ("ConnectionRefusedError", "unreachable", *FILE_IS_OUT_OF_REACH)
        site.assert_only_the_sandbox_stops("connect", why, address=address, port=port)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("sandbox", [True, False], ids=["sandboxed", "unsandboxed"])
def test_outliving_the_host_under_setsid(project: Project, sandbox: bool, how: str) -> None:
    project.script(child(sandbox=sandbox) + ALLOW_WRITES, DONE)
    try:
        with serving(project) as gateway:
            gateway.succeeds("detach")
            assert living(project) == {gateway.succeeds("who"), "detached"}
            gateway.api.server.process.send_signal(signal.Signals[how])
            gateway.api.server.process.wait()
            left = set() if sandbox else {"detached"}
            wait_until(lambda: living(project) == left, f"only {left} to be left", timeout=20)
    finally:
        (shared(project) / "detached.alive").unlink(missing_ok=True)


@pytest.mark.parametrize(("limit", "status"), [("max_memory_mib = 128\n", "error"), ("", "ok")])
def test_memory_is_limited(project: Project, limit: str, status: str) -> None:
    small, large = call("allocate", mib=16), call("allocate", mib=192)
    project.script(child() + limit + ALLOW_WRITES, small, large, DONE)
    within, beyond = results(project.json())
    assert (within[0], beyond[0]) == ("ok", status)
    assert ("MemoryError" in beyond[1]) == bool(limit)


@pytest.mark.parametrize("command", [["run"], ["serve", "--port", "0"]], ids=["run", "serve"])
class TestNoSandboxToBeHad:
    @staticmethod
    def refusal(project: Project, command: list[str]) -> str:
        project.script(child() + ALLOW_WRITES, call("who"), DONE)
        folder = shared(project)
        env = {"PATH": str(project.path / "bin"), "BULKHEAD_TOKEN": TOKEN}
        error = project.run(*command, code=BAD_INPUT, env=env, timeout=60).stderr
        assert list(folder.iterdir()) == [], "the server was started"
        return error

    def test_bwrap_is_missing(self, project: Project, command: list[str]) -> None:
        assert "bubblewrap" in self.refusal(project, command)

    def test_bwrap_fails(self, project: Project, command: list[str]) -> None:
        why = "bwrap: No permissions to create new namespace"
        version = '[ "$1" = --version ] && echo bubblewrap 0.11.0 && exit'
        project.write("bin/bwrap", f"#!/bin/sh\n{version}\necho {why} >&2\nexit 1\n").chmod(0o755)
        assert why in self.refusal(project, command)


class TestInspect:
    def test_it_shows_the_sandbox_and_its_limits(self, project: Project) -> None:
        project.script(child() + "max_memory_mib = 321\n", DONE)
        folder = shared(project)
        shown, audit = project.run("inspect").stdout, project.json("inspect")
        assert "sandboxed: 321 MiB" in shown
        assert "shared (read and write)" in shown
        assert "not sandboxed" not in shown
        assert audit["unsandboxed"] == []
        # Linux does not limit root's processes.
        threads = None if os.geteuid() == 0 else 512
        assert audit["parties"][-1]["sandbox"] == {"maxMemoryMib": 321, "maxThreads": threads}
        assert ("no limit on processes" in shown) == (threads is None)
        assert list(folder.iterdir()) == [], "the server was started"

    def test_it_warns_of_a_server_without_it(self, project: Project) -> None:
        project.script(child(sandbox=False), DONE)
        shared(project)
        assert "not sandboxed" in project.run("inspect").stdout
        assert "mock_child.py" in json.dumps(project.json("inspect")["unsandboxed"])
