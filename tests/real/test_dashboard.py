"""`bulkhead ui`, in headless Chromium."""

import json
import re
import threading
from collections.abc import Iterator

import pytest
from browser import (
    OUTBOX,
    UNTRUSTED_TOOLS,
    button,
    dashboard,
    hold_a_refund,
    link,
    press,
    press_in_place,
    tab_to,
)
from harness import PATIENCE_S, STOPPED, WAITING, Json, Project, call, events, say
from playwright.sync_api import Page, expect
from shop import ENV, Shop, open_shop, sample_orders

HTML = """"'></pre></title><img id=injected src=x onerror="window.injected=1"><b>&amp;</b>"""


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders()) as shop:
        yield shop


def test_a_blocked_run_is_approved_from_the_keyboard_and_seen_to_finish(
    shop: Shop, page: Page
) -> None:
    run_id, may_answer = hold_a_refund(shop), threading.Event()

    def hold(_: Json) -> None:
        may_answer.wait(PATIENCE_S)

    shop.model.before_reply = hold
    with dashboard(shop.project, ENV, "--by", "kim") as url:
        page.goto(url)
        press(link(page, "Approvals 1"))
        press(link(page, f"Run {run_id}"))
        expect(page.get_by_role("status")).to_have_text("blocked")
        expect(page.locator(".held")).to_contain_text('"amount": 120')
        assert shop.orders.refunds() == []

        press_in_place(button(page, "Approve"))
        expect(page.get_by_role("status")).to_have_text("running")
        first = page.locator(".timeline details").first
        tab_to(first.locator("summary"))
        page.keyboard.press("Enter")
        page.evaluate("window.neverReloaded = true")
        may_answer.set()

        expect(page.get_by_role("status")).to_have_text("success")
        expect(page.locator(".answer")).to_contain_text("I have refunded $120.00 for order A-1001.")
        assert page.evaluate("window.neverReloaded")
        expect(first.locator("pre")).to_be_visible()
        expect(first.locator("summary")).to_be_focused()
        expect(link(page, "Approvals")).to_have_text("Approvals")
    assert [request.body for request in shop.orders.refunds()] == [{"amount": 120}]
    [decision] = events(shop.project.json("trace", run_id), "approval_decided")
    assert decision["by"] == "kim"


def test_enter_in_the_reason_decides_nothing_and_deny_passes_it_on(shop: Shop, page: Page) -> None:
    hold_a_refund(shop)
    with dashboard(shop.project, ENV) as url:
        page.goto(f"{url}approvals")
        tab_to(page.get_by_label("Reason"))
        page.keyboard.type("it was used\n")
        press_in_place(button(page, "Deny"))
        press(link(page, "See the run"))
        expect(page.locator(".answer")).to_contain_text("it was used")
    assert shop.orders.refunds() == []


def test_an_open_page_follows_an_approval_from_the_terminal(shop: Shop, page: Page) -> None:
    run_id = hold_a_refund(shop)
    with dashboard(shop.project, ENV) as url:
        page.goto(f"{url}runs/{run_id}?view=wrapper")
        expect(button(page, "Approve")).to_be_visible()
        tab_to(link(page, "Native"))
        shop.project.run("approve", run_id, env=ENV)
        expect(page.get_by_role("status")).to_have_text("success")
        expect(button(page, "Approve")).to_have_count(0)
        expect(link(page, "Wrapper")).to_have_attribute("aria-current", "true")
        expect(link(page, "Native")).to_be_focused()


def test_the_switch_shows_what_a_wrapper_misses(project: Project, page: Page) -> None:
    project.copy_example()
    run = project.json()
    missed = project.json("compare", run["runId"])["missed"]
    main, reason = page.get_by_role("main"), "The policy text has the answer"
    with dashboard(project) as url:
        page.goto(f"{url}runs/{run['runId']}")
        # The two tools that it passed over share a row.
        expect(page.locator(".timeline details")).to_have_count(len(run["events"]) - 1)
        expect(main).to_contain_text(reason)
        expect(page.locator(".included").first).to_contain_text("mem_")
        expect(page.locator(".omitted").first).to_contain_text("mem_3")

        press(link(page, "Wrapper"))
        expect(main).to_contain_text(f"the wrapper missed {len(missed)} internal decision")
        expect(page.get_by_role("definition").last).to_have_text(run["answer"])
        expect(main).not_to_contain_text(reason)
        expect(main).not_to_contain_text("lookup_policy")

        press(link(page, "Native"))
        expect(main).to_contain_text(reason)


def test_quarantined_memory_is_seen_only_once_accepted(project: Project, page: Page) -> None:
    true, false = "Parcels leave on Tuesdays.", "Parcels need no address."
    project.copy_example()
    writes = (call("memory_write", text=text, scope="project") for text in (true, false))
    project.script(UNTRUSTED_TOOLS, call("lookup_policy", topic="refunds"), *writes, say("Done."))
    project.run("--grant", "write-memory")

    def found() -> list[str]:
        return [hit["text"] for hit in project.json("memory", "search", "parcels")]

    assert found() == []
    with dashboard(project) as url:
        page.goto(url)
        press(link(page, "Quarantine 2"))
        press_in_place(button(page.locator("form", has_text=true), "Accept"))
        expect(link(page, "Quarantine 1")).to_be_visible()
        press_in_place(button(page.locator("form", has_text=false), "Reject"))
        expect(page.get_by_role("main")).to_contain_text("No memory waits")
    assert found() == [true]


def test_a_bar_of_a_chart_leads_to_its_runs(shop: Shop, page: Page) -> None:
    shop.project.run("--user", "ana", "--goal", "Where is A-1001?", env=ENV)
    shop.project.run("--goal", "Where is A-1002?", code=STOPPED, env=ENV)
    with dashboard(shop.project, ENV) as url:
        page.goto(url)
        bars = page.get_by_role("group", name="Stop reasons").get_by_role("link")
        expect(bars).to_have_count(2)
        tab_to(bars.last)
        page.keyboard.press("ArrowLeft")
        expect(bars.first).to_be_focused()
        expect(bars.first).to_have_accessible_name(re.compile("1 success"))
        page.keyboard.press("Enter")
        expect(page.locator("tbody a")).to_have_text(["Where is A-1001?"])


def test_guest_text_stays_text_and_nothing_comes_from_outside(project: Project, page: Page) -> None:
    project.copy_example()
    project.script(
        UNTRUSTED_TOOLS + OUTBOX,
        {"content": HTML, **call("draft_message", to="ana", text=HTML)},
        call("memory_write", text=HTML, scope="project"),
        call("send_message", to="ana", text=HTML),
        say(HTML),
    )
    flags = ["--grant", "write-memory", "--goal", HTML, "--label", f"note={HTML}"]
    ended, held = (project.json(*flags, code=WAITING)["runId"] for _ in range(2))
    project.run("deny", ended, "--reason", HTML)
    case = {"caseId": "html", "input": HTML, "script": [say("No.")]}
    project.write("case.json", json.dumps({**case, "expected": {"answerContains": HTML}}))
    project.run("eval", "case.json", code=STOPPED)

    requested: list[str] = []
    page.on("request", lambda request: requested.append(request.url))
    runs = [f"runs/{run}{view}" for run in (ended, held) for view in ("", "?view=wrapper")]
    with dashboard(project) as url:
        for path in [
            "",
            "evals",
            "evals/1",
            "runs",
            "approvals",
            "memory",
            "entries?all=any",
            f"runs/{held}/thread",
            *runs,
        ]:
            page.goto(url + path)
            if path not in ("", "evals"):
                expect(page.get_by_role("main")).to_contain_text("</title><img id=injected src=x")
            assert page.locator("#injected").count() == 0, path
            assert page.evaluate("window.injected") is None, path
        expect(page.locator(".held")).to_contain_text("<b>&amp;</b>")
    assert {f"{url}style.css", f"{url}script.js"} <= set(requested)
    assert [other for other in requested if not other.startswith(url)] == []
