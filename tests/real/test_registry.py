"""Components from a real OCI registry, on loopback."""

import base64
import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path

import pytest
from harness import BAD_INPUT, PATIENCE_S, REPO, STOPPED, Project, Running, call, free_port, running
from mcp_tools import DONE, results

USER, PASSWORD = "ana", "password-of-the-registry"
# The registry takes only bcrypt, which Python does not have.
HTPASSWD = f"{USER}:$2b$04$lw8XdjU68DsMYq5hSjPXPO5eu64AYhPGALRw3SgS97Hydxl.nyuMC\n"
NAME = "tools/support"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
COMPONENT = (REPO / "guests/support.wasm").read_bytes()
# It is as long and as valid as the first, so only a digest tells them apart.
ALTERED = COMPONENT.replace(b"30 days", b"99 days")


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def basic(password: str) -> str:
    return base64.b64encode(f"{USER}:{password}".encode()).decode()


@dataclass
class Registry:
    address: str
    storage: Path
    server: Running

    def send(self, method: str, target: str, body: bytes, content_type: str) -> HTTPMessage:
        headers = {"Authorization": f"Basic {basic(PASSWORD)}", "Content-Type": content_type}
        with closing(HTTPConnection(self.address, timeout=PATIENCE_S)) as connection:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            assert response.status in (201, 202), response.read()
            return response.headers

    def upload(self, data: bytes, media_type: str) -> dict[str, object]:
        octets = "application/octet-stream"
        place = self.send("POST", f"/v2/{NAME}/blobs/uploads/", b"", octets)["Location"]
        self.send("PUT", f"{place}&digest={digest_of(data)}", data, octets)
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

    def push(self, component: bytes) -> str:
        """Tags it `1.0`, in the Wasm artifact layout. Returns the manifest's digest."""
        config = {
            "created": "2026-01-01T00:00:00Z",
            "architecture": "wasm",
            "os": "wasip2",
            "layerDigests": [digest_of(component)],
            "component": {"exports": [], "imports": []},
        }
        config_type = "application/vnd.wasm.config.v0+json"
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": self.upload(json.dumps(config).encode(), config_type),
            "layers": [self.upload(component, "application/wasm")],
        }
        body = json.dumps(manifest).encode()
        self.send("PUT", f"/v2/{NAME}/manifests/1.0", body, MANIFEST_TYPE)
        return digest_of(body)

    def blob(self, digest: str) -> Path:
        [file] = self.storage.glob(f"**/blobs/sha256/*/{digest.removeprefix('sha256:')}/data")
        return file

    def stop(self) -> None:
        self.server.process.kill()
        self.server.process.wait()


def log_in(project: Project, registry: Registry, password: str) -> None:
    auths = {registry.address: {"auth": basic(password)}}
    project.write("docker/config.json", json.dumps({"auths": auths}))


def use(project: Project, registry: Registry, version: str = ":1.0") -> None:
    table = f'[[tools]]\ncomponent = "oci://{registry.address}/{NAME}{version}"\n'
    project.script(table, call("lookup_policy", topic="refunds"), DONE)


def policy(project: Project) -> str:
    [(status, content)] = results(project.json())
    assert status == "ok"
    return content


@pytest.fixture
def cache(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty one, since the shared cache would spare a test its pull."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BULKHEAD_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def registry(project: Project, cache: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Registry]:
    """It has the component, and the project is logged in and names its tag."""
    port, storage = free_port(), project.path / "registry/storage"
    htpasswd = {"realm": "tests", "path": str(project.write("registry/htpasswd", HTPASSWD))}
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": f"127.0.0.1:{port}", "relativeurls": True},
        "auth": {"htpasswd": htpasswd},
    }
    file = project.write("registry/config.yml", json.dumps(settings))
    monkeypatch.setenv("DOCKER_CONFIG", str(project.path / "docker"))
    with running(["docker-registry", "serve", file]) as server:
        server.wait_for_port(port)
        registry = Registry(f"127.0.0.1:{port}", storage, server)
        registry.push(COMPONENT)
        log_in(project, registry, PASSWORD)
        use(project, registry)
        yield registry


@pytest.mark.parametrize("by", ["tag", "digest"])
def test_it_is_pulled_once_and_then_needs_no_registry(
    project: Project, registry: Registry, by: str
) -> None:
    if by == "digest":
        use(project, registry, f"@{registry.push(COMPONENT)}")
        registry.push(ALTERED)
    assert "30 days" in policy(project)
    registry.stop()
    assert "30 days" in policy(project)


def test_a_blob_that_was_altered_in_the_registry_is_refused(
    project: Project, registry: Registry
) -> None:
    blob = registry.blob(digest_of(COMPONENT))
    blob.write_bytes(ALTERED)
    assert digest_of(COMPONENT) in project.run(code=BAD_INPUT).stderr
    # Nothing of it was kept.
    blob.write_bytes(COMPONENT)
    assert "30 days" in policy(project)


def test_a_manifest_that_was_altered_in_the_registry_is_refused(
    project: Project, registry: Registry
) -> None:
    pinned, other = registry.push(COMPONENT), registry.push(ALTERED)
    shutil.copy(registry.blob(other), registry.blob(pinned))
    use(project, registry, f"@{pinned}")
    assert "digest" in project.run(code=BAD_INPUT).stderr


def test_a_blob_that_was_altered_in_the_cache_is_refused(
    project: Project, registry: Registry, cache: Path
) -> None:
    project.run("fetch")
    [kept] = (it for it in cache.rglob("*") if it.is_file() and it.read_bytes() == COMPONENT)
    kept.write_bytes(ALTERED)
    registry.stop()
    assert registry.address in project.run(code=BAD_INPUT).stderr


def test_a_blob_that_was_altered_in_the_cache_is_pulled_again_with_a_warning(
    project: Project, registry: Registry, cache: Path
) -> None:
    project.run("fetch")
    [kept] = (it for it in cache.rglob("*") if it.is_file() and it.read_bytes() == COMPONENT)
    kept.write_bytes(ALTERED)
    done = project.run("--json")
    assert f"{registry.address}/{NAME}:1.0 has been altered" in done.stderr
    assert "30 days" in results(json.loads(done.stdout))[0][1]
    assert "altered" not in project.run().stderr


def test_a_moved_tag_is_refused_against_the_lock(
    project: Project, registry: Registry, cache: Path
) -> None:
    project.run("lock")
    registry.push(ALTERED)
    project.run("fetch")
    assert "30 days" in policy(project)

    # As on another machine, which has only the lock.
    shutil.rmtree(cache)
    error = project.run(code=BAD_INPUT).stderr
    assert digest_of(COMPONENT) in error
    assert digest_of(ALTERED) in error
    project.run("lock", "--check", code=STOPPED)

    project.run("lock")
    assert "99 days" in policy(project)


def test_with_no_lock_a_tag_moves_only_at_a_fetch(project: Project, registry: Registry) -> None:
    project.run("fetch")
    registry.push(ALTERED)
    assert "30 days" in policy(project)
    project.run("fetch")
    assert "99 days" in policy(project)


@pytest.mark.parametrize("stored", ["wrong", "none"])
def test_a_failed_login_is_a_clear_error(project: Project, registry: Registry, stored: str) -> None:
    wrong = "not-the-password"
    log_in(project, registry, wrong)
    if stored == "none":
        shutil.rmtree(project.path / "docker")
    error = project.run(code=BAD_INPUT).stderr
    assert registry.address in error
    assert "not authorized" in error.lower()
    hints = {
        "wrong": "did not take Docker's login. Run `docker login` again",
        "none": "Docker has no login for this registry. Run `docker login`",
    }
    assert hints[stored] in error
    assert wrong not in error
    assert basic(wrong) not in error
