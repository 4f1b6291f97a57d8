"""The wheel, the archive and the container's scripts, outside the checkout. And the tutorials."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from harness import PATIENCE_S, REPO, free_port, running

BLOCK = re.compile(r"([^\n]*)\n\n```(\w+)\n(.*?)```", re.DOTALL)
IMAGES_USER = 10001


@pytest.fixture(scope="module")
def dist(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([REPO / "packaging/build.sh", binary, folder], check=True)
    return folder


def as_script(page: str) -> tuple[str, list[str]]:
    """What a reader types and saves, and the pieces of output that the page shows, in order."""
    script, shown = ["set -e", "exec 2>&1"], []
    for before, language, text in BLOCK.findall(page):
        if file := re.search(r"[Ss]ave (?:it|this) as `(.+)`:$", before):
            script.append(f"cat > {file[1]} <<'END'\n{text}END")
        elif language == "sh":
            script.append(text)
            shown += [it.lstrip("… ") for it in re.findall(r"^# (.*)", text, re.MULTILINE)]
            # A reader waits for the servers to start.
            for port in re.findall(r"127.0.0.1:(\d+)", page) if " &\n" in text else []:
                script.append(f"until (: </dev/tcp/127.0.0.1/{port}) 2>&-; do sleep 0.1; done")
    return "\n".join(script), shown


@pytest.mark.parametrize("name", ["guard-an-agent", "support-agent"])
def test_a_tutorial_works_with_only_the_wheel(dist: Path, tmp_path: Path, name: str) -> None:
    [wheel] = dist.glob("bulkhead-*manylinux*.whl")
    shutil.copy(wheel, tmp_path)
    page = (REPO / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
    for port in ("8420", "8421"):
        page = re.sub(rf"\b{port}\b", str(free_port()), page)
    script, shown = as_script(page)
    path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    with running(["bash", "-c", script], cwd=tmp_path, env=path) as reader:
        assert reader.process.wait(PATIENCE_S * 2) == 0, reader.output()
        output = rest = reader.output()
    assert len(shown) > 5
    for piece in shown:
        _, found, rest = rest.partition(piece)
        assert found, f"{piece!r} is not where the page has it:\n{output}"


@pytest.fixture
def root() -> Iterator[Path]:
    """Unlike pytest's own folders, another user can enter it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_the_images_scripts_serve_as_a_plain_user(dist: Path, root: Path) -> None:
    [archive] = dist.glob("bulkhead-*.tar.gz")
    subprocess.run([REPO / "packaging/lay-out.sh", archive, root], check=True)
    project = root / "project/demo"
    subprocess.run([root / "usr/local/bin/bulkhead", "init", project], check=True)
    (project / "bulkhead.toml").write_text('[model]\nscript = "replies.json"\n', encoding="utf-8")

    as_user = ["setpriv", f"--reuid={IMAGES_USER}", f"--regid={IMAGES_USER}", "--clear-groups"]
    start = ["env", "-u", "BULKHEAD_CACHE_DIR", *(as_user if os.geteuid() == 0 else [])]
    start.append(str(root / "usr/local/bin/bulkhead-entrypoint"))
    port = free_port()
    env = {"DATA_DIR": str(root / "data"), "LISTEN_HOST": "127.0.0.1", "PORT": str(port)}
    with running(start, cwd=project, env={**env, "BULKHEAD_TOKEN": "t" * 16}) as server:
        server.wait_for_output("listening on")
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/readyz") as reply:
            assert reply.status == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0, server.output()
    listed = subprocess.check_output([*start, "runs", "--json"], cwd=project, env=os.environ | env)
    assert json.loads(listed) == []
    assert (root / "data/store/bulkhead.db").stat().st_uid == (os.geteuid() or IMAGES_USER)
