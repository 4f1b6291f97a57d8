"""Fixtures for every test in this folder. Start the tests with run.sh."""

import os
from collections.abc import Iterator
from pathlib import Path

import postgres
import pytest
from browser import chromium, watched_page
from harness import WORK, Project
from playwright.sync_api import Browser, Page

pytest.register_assert_rewrite("children", "mcp_calls", "mcp_tools", "replicas")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: takes minutes or a large install, so CI skips it")


@pytest.fixture(scope="session")
def binary() -> Path:
    """The `bulkhead` command under test."""
    path = Path(os.environ.get("BULKHEAD", "")).absolute()
    if not path.is_file():
        pytest.exit("Use tests/real/run.sh, or set BULKHEAD to the binary's path.", returncode=2)
    return path


@pytest.fixture(scope="session", autouse=True)
def environment() -> Iterator[None]:
    """Shares compiled components between tests, and keeps the user's own settings out."""
    # The host refuses a cache that another user could write to.
    cache = WORK / f"cache-{os.geteuid()}"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("BULKHEAD_", "PG", "OTEL_", "TRACEPARENT", "TRACESTATE")):
                patch.delenv(name)
        patch.setenv("BULKHEAD_CACHE_DIR", str(cache))
        yield


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture
def project(binary: Path, tmp_path: Path) -> Project:
    """An empty project."""
    return Project(binary, tmp_path)


@pytest.fixture(scope="session")
def database_server() -> Iterator[postgres.Server]:
    """A test may restart it, and keeps to a database of its own."""
    # The machine never crashes, so what Postgres has written outlasts it without a sync.
    with postgres.server("fsync = off") as server:
        yield server


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    with watched_page(browser) as page:
        yield page
