"""The dashboard's links, filters, live pages and playground."""

import base64
import json
import re
import threading
from collections.abc import Iterator
from typing import Literal

import pytest
from browser import OUTBOX, UNTRUSTED_TOOLS, button, dashboard, hold_a_refund, link, press, tab_to
from harness import PATIENCE_S, STOPPED, WORK, Json, Project, call, say
from playwright.sync_api import Page, expect
from shop import ENV, Handler, Server, in_background, open_shop, sample_orders

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
FAILING: Json = {
    "input": "Hi.",
    "script": [say("No.")],
    "expected": {"answerContains": "Yes"},
    "owner": "billing",
}


def expect_goals(page: Page, *goals: str) -> None:
    expect(page.locator("tbody a")).to_have_text(list(goals))


def test_links_keep_to_one_tenant_and_user_also_for_an_email_address(
    project: Project, page: Page
) -> None:
    project.script("", say("Done."))
    ana, bob = "ana@example.com", "bob@example.com"
    everyone = [("acme", ana, "t"), ("acme", ana, "u"), ("acme", bob, "t"), ("zeta", ana, "t")]
    ids = [
        project.json("--goal", f"run {it}", "--tenant", tenant, "--user", user, "--thread", thread)[
            "runId"
        ]
        for it, (tenant, user, thread) in enumerate(everyone)
    ]
    with dashboard(project) as url:
        for fact, goals in (("Thread", ["run 0"]), ("User", ["run 1", "run 0"])):
            page.goto(f"{url}runs/{ids[0][:8]}")
            expect(page.locator("#facts")).to_contain_text("Tenantacme")
            page.locator("#facts div", has_text=fact).get_by_role("link").click()
            expect_goals(page, *goals)
        page.goto(f"{url}runs?tenant=zeta")
        expect_goals(page, "run 3")
        expect(page.locator("tbody")).to_contain_text(ids[3])
        page.goto(f"{url}runs/last")
        expect(page).to_have_url(f"{url}runs/{ids[3]}")


def test_filters_forgive_spaces_and_stay_with_their_list(project: Project, page: Page) -> None:
    project.script("", say("Done."))
    project.run("--goal", "both", "--label", "a=1", "--label", "b=2")
    project.run("--goal", "one", "--label", "a=1")
    project.script("", say(" "))
    project.run("--goal", "bad", code=STOPPED)
    with dashboard(project) as url:
        page.goto(f"{url}runs")
        page.get_by_label("Label").fill(" a = 1 ")
        page.get_by_label("Since").fill("Yesterday")
        press(button(page, "Filter"))
        expect_goals(page, "one", "both")
        page.get_by_label("And label").fill("b=2")
        press(button(page, "Filter"))
        expect_goals(page, "both")
        page.get_by_label("Since").fill("soon")
        press(button(page, "Filter"))
        expect(page.get_by_role("alert")).to_contain_text("`soon` is neither")
        expect(page.get_by_label("And label").first).to_have_value("b=2")
        page.go_back()
        expect(page.get_by_label("Since")).to_have_value("Yesterday")
        page.goto(f"{url}runs?stopReason=failed")
        expect_goals(page, "bad")
        assert page.request.get(f"{url}runs?since=today").ok


class SlowModel(Server):
    """Streams half of its answer, and the rest when it is let."""

    def __init__(self) -> None:
        super().__init__(0, SlowHandler)
        self.may_end = threading.Event()


class SlowHandler(Handler):
    server: SlowModel

    def do_POST(self) -> None:
        self.read_json()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.send_choice({"delta": {"role": "assistant", "content": "The first half, "}})
        self.server.may_end.wait(PATIENCE_S)
        self.send_choice({"delta": {"content": "and the rest."}, "finish_reason": "stop"})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_choice(self, choice: Json) -> None:
        self.wfile.write(f"data: {json.dumps({'choices': [{'index': 0, **choice}]})}\n\n".encode())
        self.wfile.flush()


def test_the_playground_streams_and_a_live_page_tells_the_truth(
    project: Project, page: Page
) -> None:
    model = SlowModel()
    project.write("bulkhead.toml", f'[model]\nbase_url = "{model.url}/v1"\nname = "slow"\n')
    with in_background(model), dashboard(project, None, "--by", "kim") as url:
        page.goto(f"{url}playground")
        page.get_by_label("User").fill("ana")
        page.get_by_label("Message").fill("Hello")
        press(button(page, "Send"))
        chat = page.url
        expect(page.locator("#draft")).to_contain_text("The first half,")
        page.goto(f"{url}runs?stopReason=running")
        link(page, "Hello").click()
        expect(page.locator("#draft")).to_contain_text("The first half,")
        expect(page.locator("#time")).to_have_text(re.compile(r"\d s$"))

        page.route("**/version?*", lambda route: route.fulfill(status=503))
        expect(page.locator("#contact")).to_contain_text("may be out of date")
        page.unroute("**/version?*")
        expect(page.locator("#contact")).to_be_hidden()
        page.goto(chat)
        page.get_by_label("Message").fill("half typed")
        model.may_end.set()
        expect(page.get_by_role("status")).to_have_text("success")
        expect(page.locator(".said.agent")).to_contain_text("The first half, and the rest.")
        expect(page.get_by_label("Message")).to_have_value("half typed")
        expect(page.get_by_label("Message")).to_be_focused()

        press(button(page, "Send"))
        expect(page.locator(".turn .said.agent")).to_have_count(2)
        page.get_by_label("Name of the case").fill("greets")
        page.get_by_label("The answer must contain").fill("the rest")
        press(button(page, "Save as an eval case"))
        expect(page.locator(".state")).to_have_text("pass")
    assert project.json("eval", "evals/greets.json")["passed"] == 1
    assert {(it["user"], it["labels"]["playground"]) for it in project.json("runs")[-2:]} == {
        ("ana", "kim")
    }


def test_a_long_timeline_is_whole_and_folds_its_alternatives(project: Project, page: Page) -> None:
    project.copy_example()
    looks = [call("lookup_policy", topic=f"topic {it}") for it in range(60)]
    limits = "[limits]\nmax_steps = 70\nmax_tool_errors = 70\n"
    project.script(UNTRUSTED_TOOLS + OUTBOX + limits, *looks, say("Done."))
    assert len(project.json()["events"]) > 300
    with dashboard(project) as url:
        page.goto(f"{url}runs/last")
        expect(page.locator(".timeline summary").last).to_contain_text("success")
        expect(page.locator(".timeline summary", has_text="alternative_rejected")).to_have_count(60)
    assert project.run("trace", "last").stdout.count("alternative_rejected") == 60


def test_an_erased_run_claims_no_grants(project: Project, page: Page) -> None:
    project.copy_example()
    project.run()
    project.run("memory", "forget", "mem_1")
    with dashboard(project) as url:
        page.goto(f"{url}runs/last")
        expect(page.locator("#grants")).to_contain_text("erased with the run")


def test_an_eval_says_what_broke_its_gate_and_no_error_is_raw(project: Project, page: Page) -> None:
    project.script("", say("Done."))
    cases = [{**FAILING, "caseId": it, "severity": it} for it in ("low", "critical")]
    project.write("cases.json", json.dumps(cases))
    project.run("eval", "cases.json", "--fail-on", "high", "--repeat", "2", code=STOPPED)
    with dashboard(project) as url:
        page.goto(f"{url}evals/1")
        rows = page.locator("tbody tr")
        expect(rows.first).to_contain_text(
            re.compile(r"broke the gate\s*critical\s*billing\s*0 of 2")
        )
        expect(rows.last).to_contain_text("does not block")
        link(page, "critical").click()
        expect(page.get_by_role("status")).to_have_text("eval: fail")
        link(page, "Back to its eval").click()
        expect(page).to_have_url(f"{url}evals/1")
        for path in (
            "evals/x",
            "evals?from=-1",
            "runs/last?from=x",
            "memory/review",
            "entries/why",
        ):
            page.goto(url + path)
            expect(page.get_by_role("heading", level=1)).to_have_text("Not done")
            expect(page.get_by_role("alert")).to_contain_text("none that the dashboard knows")


@pytest.fixture
def pages(project: Project) -> Iterator[tuple[str, str]]:
    """The dashboard of a shop that has something on each page, and the run that waits there."""
    with open_shop(project, sample_orders(), whole=True) as shop:
        (project.path / "photo.png").write_bytes(base64.b64decode(PIXEL))
        whose = ("--user", "ana", "--thread", "t")
        project.run(*whose, "--goal", "Wo sind meine Rechnungen?", "--attach", "photo.png", env=ENV)
        run = hold_a_refund(shop, "ana", "Refund A-1001", "--thread", "t")
        entry = {"id": "claim", "scope": "project", "text": "A claim.", "state": "quarantined"}
        project.run("memory", "import", project.write("in.jsonl", json.dumps(entry)), env=ENV)
        case = project.write("case.json", json.dumps({**FAILING, "caseId": "a"}))
        project.run("eval", case, code=STOPPED, env=ENV)
        with dashboard(project, ENV) as url:
            yield url, run


def test_a_thread_memory_and_the_project_have_pages(pages: tuple[str, str], page: Page) -> None:
    url, run = pages
    page.goto(f"{url}runs/{run}/thread")
    expect(page.get_by_role("img", name="An attached image")).to_have_js_property("naturalWidth", 1)
    press(link(page, "See the delegate's run"))
    expect(page.locator("#facts")).to_contain_text(f"Part of{run}")
    page.go_back()
    page.locator(".step", has_text="Cites").get_by_role("link").first.click()
    expect(page.get_by_role("main")).to_contain_text("It comes fromthe file")

    press(link(page, "Memory"))
    tab_to(page.get_by_label("Words"))
    page.keyboard.type("Rechnung\n")
    expect(page.locator("tbody a").first).to_contain_text("Rechnungen")
    press(link(page, "Project"))
    expect(page.get_by_role("main")).to_contain_text("refund_order (write): by its arguments")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_axe_finds_nothing_and_no_page_is_wider_than_a_phone(
    pages: tuple[str, str], page: Page, scheme: Literal["light", "dark"], width: int
) -> None:
    url, run = pages
    axe = (WORK / "axe/node_modules/axe-core/axe.min.js").read_text(encoding="utf-8")
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    found = []

    def check() -> None:
        page.evaluate(axe)
        for it in page.evaluate("axe.run()")["violations"]:
            found.append(
                (page.url, it["id"], it["nodes"][0]["failureSummary"], it["nodes"][0]["html"])
            )
        if page.evaluate("document.documentElement.scrollWidth") > width:
            found.append((page.url, "too wide", "", ""))

    of_runs = ["runs", "runs/last", *(f"runs/{run}{it}" for it in ("", "?view=wrapper", "/thread"))]
    of_memory = ["memory", "entries", "entries/why?id=claim"]
    for path in [
        "",
        "approvals",
        *of_runs,
        *of_memory,
        "evals",
        "evals/1",
        "project",
        "nothing",
        "playground",
    ]:
        page.goto(url + path)
        check()
    page.get_by_label("User").fill("bob")
    page.get_by_label("Message").fill("Refund B-2001")
    press(button(page, "Send"))
    button(page, "Approve").click()
    expect(page.get_by_role("status")).to_have_text("success")
    check()
    assert found == []
