"""Opens `bulkhead ui` in headless Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pytest
from harness import PATIENCE_S, WAITING, Env, Project
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from shop import ENV, Shop

UNTRUSTED_TOOLS = '[[tools]]\ncomponent = "guests/support.wasm"\ntrusted = false\n'
OUTBOX = (
    '[[tools]]\ncomponent = "guests/outbox.wasm"\n'
    'dirs = [{ host = "outbox", guest = "/outbox", write = true }]\n'
)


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
def dashboard(project: Project, env: Env | None = None, *flags: str) -> Iterator[str]:
    """The address that it prints, with its token."""
    with project.start("ui", *flags, env=env) as server:
        yield server.wait_for_output(r"the dashboard is at (\S+)\n")[1]


def hold_a_refund(shop: Shop, user: str = "ana", goal: str = "Refund A-1001", *flags: str) -> str:
    run = shop.project.json("--user", user, "--goal", goal, *flags, code=WAITING, env=ENV)
    return str(run["runId"])


def tab_to(target: Locator) -> None:
    expect(target).to_be_visible()
    for _ in range(120):
        target.page.keyboard.press("Tab")
        if target.evaluate("it => it === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def press(target: Locator) -> None:
    """Follows a link or sends a form, with the keyboard alone."""
    tab_to(target)
    with target.page.expect_navigation():
        target.page.keyboard.press("Enter")


def press_in_place(target: Locator) -> None:
    """As `press`, for a card's button."""
    tab_to(target)
    expect(target).to_be_enabled()
    target.page.keyboard.press("Enter")


def link(page: Page, name: str) -> Locator:
    return page.get_by_role("link", name=name)


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name)


def card_of(page: Page, run_id: str) -> Locator:
    return page.locator(f"[data-run='{run_id}']")


def middle(target: Locator) -> tuple[float, float]:
    box = target.bounding_box()
    assert box
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@contextmanager
def watched_page(browser: Browser) -> Iterator[Page]:
    """Fails on a script's error or a breach of the content policy."""
    errors: list[str] = []
    with closing(browser.new_page(viewport={"width": 1280, "height": 1600})) as page:
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: errors.append(line.text) if line.type == "error" else None)
        yield page
    # A page outlives its server by a moment, and some tests ask for what is refused.
    assert [error for error in errors if "Failed to load resource" not in error] == []
