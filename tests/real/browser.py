"""Opens `bulkhead ui` in headless Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from harness import PATIENCE_S, Env, Project
from playwright.sync_api import Browser, expect, sync_playwright


@contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which("chromium")
    assert path, "chromium is not on the PATH"
    expect.set_options(timeout=PATIENCE_S * 1000)
    # No name resolves, so neither the browser nor a faulty page can leave the machine.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=flags)) as browser,
    ):
        yield browser


@contextmanager
def dashboard(project: Project, env: Env | None = None) -> Iterator[str]:
    """The address that it prints, with its token."""
    with project.start("ui", env=env) as server:
        yield server.wait_for_output(r"the dashboard is at (\S+)\n")[1]
