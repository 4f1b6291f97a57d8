"""An approver knows what they decide, and the record knows who."""

import json
import random
import signal
import threading
from collections.abc import Iterator

import pytest
from browser import (
    OUTBOX,
    UNTRUSTED_TOOLS,
    button,
    card_of,
    dashboard,
    hold_a_refund,
    link,
    middle,
    watched_page,
)
from harness import PATIENCE_S, STOPPED, WAITING, Project, call, events, say, wait_until
from playwright.sync_api import Browser, Page, expect
from shop import ENV, Order, Request, Shop, open_shop, sample_orders


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders()) as shop:
        yield shop


def stop_polling(page: Page) -> None:
    page.route("**/approvals?*", lambda route: route.abort())


def test_a_card_has_the_whole_conversation_and_all_that_is_known(shop: Shop, page: Page) -> None:
    plea = "x" * 300 + "\nPlease do NOT re\u00adfund\u200d it"
    whose = ("--thread", "t", "--tenant", "acme")
    run = hold_a_refund(shop, "ana", "Refund A-1001", *whose)
    with dashboard(shop.project, ENV, "--by", "kim@example.com") as url:
        page.goto(f"{url}approvals")
        card = card_of(page, run)
        for fact in ("Tenantacme", "Userana", "Why it waits", "0 of 100", "Expires"):
            expect(card).to_contain_text(fact)
        card.get_by_label("New amount").fill("80")
        place = middle(button(card, "Approve"))

        shop.model.script.append(say("Noted."))
        shop.project.run("--user", "ana", "--goal", plea, *whose, env=ENV)
        expect(card).to_contain_text("The user has said more")
        said = card.locator(".said.user p").last
        assert said.inner_text() == "x" * 300 + "\nPlease do NOT re\\u{ad}fund\\u{200d} it"
        assert middle(button(card, "Approve")) == place
        expect(card.get_by_label("New amount")).to_be_focused()

        button(card, "Approve").click()
        expect(card).to_contain_text(
            "Approved by kim@example.com. With amount = 80. The call was made."
        )
        link(page, "See the run").click()
        expect(page.locator("#decisions")).to_contain_text("approved by kim@example.com")
    assert [it.body for it in shop.orders.refunds()] == [{"amount": 80}]


def test_a_card_says_where_its_target_came_from(project: Project, page: Page) -> None:
    project.copy_example()
    rules = '[policy]\nwrite = "planned"\n[flow]\nsend_message.targets = ["to"]\n'
    sending = call("send_message", to="mallory", text='Hi\n"to": "ana"')
    project.script(
        UNTRUSTED_TOOLS + OUTBOX + rules, call("lookup_policy", topic="refunds"), sending
    )
    project.write("plan.json", json.dumps({"writes": [{"tool": "send_message"}]}))
    project.run("--plan", "plan.json", code=WAITING)
    with dashboard(project) as url:
        page.goto(f"{url}approvals")
        expect(page.locator(".held dd", has_text="not vouched for")).to_contain_text("mallory")
        rows = page.locator(".arguments pre").all_inner_texts()
        assert rows == ['"to": "mallory"', '"text": "Hi\n"to": "ana""']


def test_nothing_moves_under_the_pointer(shop: Shop, page: Page) -> None:
    large, small = hold_a_refund(shop, "bob", "Refund B-2001"), hold_a_refund(shop)
    with dashboard(shop.project, ENV, "--by", "B") as url:
        page.goto(f"{url}approvals")
        pointer, other = (middle(button(card_of(page, it), "Approve")) for it in (small, large))
        card_of(page, large).get_by_label("Reason").fill("half typed")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('.said.user p'))")
        shop.project.run("approve", small, "--by", "A", env=ENV)
        newest = hold_a_refund(shop, "ana", "Refund A-1001")

        expect(card_of(page, small)).to_contain_text("already approved by A. The call was made.")
        expect(page.locator(".held").last).to_have_attribute("data-run", newest)
        assert middle(button(card_of(page, large), "Approve")) == other
        assert page.evaluate("getSelection().toString()").strip() == "Refund A-1001"
        expect(card_of(page, large).get_by_label("Reason")).to_have_value("half typed")
        page.mouse.click(*pointer)
        button(card_of(page, newest), "Cancel the run").click()
        expect(card_of(page, newest)).to_contain_text("ancelled by B")
    assert [it.body for it in shop.orders.refunds()] == [{"amount": 120}]
    assert [it["runId"] for it in shop.project.json("runs", "--waiting")] == [large]


def test_a_late_approver_reads_who_was_first_and_a_double_click_is_one(
    shop: Shop, page: Page
) -> None:
    denied, open_one = hold_a_refund(shop), hold_a_refund(shop, "bob", "Refund B-2001")
    with dashboard(shop.project, ENV, "--by", "B") as url:
        stop_polling(page)
        page.goto(f"{url}approvals")
        shop.project.run("deny", denied, "--by", "A", env=ENV)
        button(card_of(page, denied), "Approve").click()
        expect(card_of(page, denied)).to_contain_text("already denied by A")
        expect(link(page, "See the run")).to_have_attribute("href", f"runs/{denied}")

        button(card_of(page, open_one), "Approve").dblclick()
        expect(card_of(page, open_one)).to_contain_text("Approved by B.")
        # As a browser with no script would send it again.
        form: dict[str, str | float | bool] = {"call": "call_2", "action": "approve"}
        origin = {"Origin": url.rsplit("/", 2)[0]}
        assert page.request.post(f"{url}runs/{open_one}", form=form, headers=origin).ok
        late = page.request.post(f"{url}runs/{denied}", form=form, headers=origin)
        assert late.status == 409 and "already denied by A" in late.text()
    assert [it.body for it in shop.orders.refunds()] == [{"amount": 340}]


def test_two_racing_browsers_decide_only_what_they_point_at(
    project: Project, browser: Browser
) -> None:
    orders = [Order(f"A-{1000 + it}", f"u{it}", "lamp", 200 + it, "delivered") for it in range(8)]
    with (
        open_shop(project, orders) as shop,
        watched_page(browser) as one,
        watched_page(browser) as two,
    ):
        runs = [hold_a_refund(shop, f"u{it}", f"Refund A-{1000 + it}") for it in range(8)]
        with (
            dashboard(project, ENV, "--by", "A") as first,
            dashboard(project, ENV, "--by", "B") as second,
        ):
            aims = []
            for page, url, action in ((one, first, "Approve"), (two, second, "Deny")):
                page.set_viewport_size({"width": 1280, "height": 6000})
                page.goto(f"{url}approvals")
                # Every other card is aimed at by nobody.
                aims += [(page, middle(button(card_of(page, it), action))) for it in runs[::2]]
            random.Random(1).shuffle(aims)
            for page, pointer in aims * 2:
                page.mouse.click(*pointer)
            for page in (one, two):
                expect(page.locator(".held[data-final]")).to_have_count(4)
            approved = [it for it in runs[::2] if "by A" in card_of(two, it).inner_text()]
    assert {it["runId"] for it in project.json("runs", "--waiting")} == set(runs[1::2])
    paid = sorted(it.body["amount"] for it in shop.orders.refunds() if it.body)
    assert paid == [200 + runs.index(it) for it in approved]


def test_a_write_that_a_crash_left_in_doubt_is_listed(shop: Shop, page: Page) -> None:
    has_come, may_reply = threading.Event(), threading.Event()

    def stall(request: Request) -> None:
        if request.method == "POST":
            has_come.set()
            may_reply.wait(PATIENCE_S)

    shop.orders.before_reply = stall
    with dashboard(shop.project, ENV, "--by", "kim") as url:
        page.goto(f"{url}approvals")
        expect(page.get_by_role("main")).to_contain_text("No run waits for a person")
        with shop.project.start("--user", "ana", "--goal", "Refund A-1002", env=ENV) as run:
            assert has_come.wait(PATIENCE_S)
            run.process.send_signal(signal.SIGKILL)
        may_reply.set()
        expect(page.locator(".held")).to_contain_text("refund_order may or may not have happened")
        expect(link(page, "Approvals 1")).to_be_visible()
        button(page, "Resume").click()
        button(page, "It happened").click()
        expect(page.locator(".held").last).to_contain_text("Marked as done by kim")
        wait_until(lambda: shop.project.json("runs")[0]["stopReason"] == "success", "its end")
    assert len(shop.orders.refunds()) == 1


def test_a_missing_key_or_manifest_is_said_first_and_the_run_can_be_cancelled(
    shop: Shop, page: Page
) -> None:
    run = hold_a_refund(shop)
    with dashboard(shop.project, None, "--by", "kim") as url:
        page.goto(f"{url}approvals")
        expect(page.get_by_role("alert")).to_contain_text("ORDERS_KEY is not set")
        (shop.project.path / "bulkhead.toml").unlink()
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("bulkhead.toml, which is not there")
        button(page, "Cancel the run").click()
        expect(card_of(page, run)).to_contain_text("ancelled by kim")
    assert "cancelled by kim" in shop.project.json("trace", run)["why"]


def test_a_failed_run_says_that_its_write_was_made(project: Project, page: Page) -> None:
    project.copy_example()
    project.script(
        OUTBOX + '[policy]\nwrite = "allow"\n', call("send_message", to="ana", text="Hi")
    )
    project.run(code=STOPPED)
    with dashboard(project) as url:
        page.goto(f"{url}runs/last")
        expect(page.get_by_role("status")).to_have_text("agent_failure")
        expect(page.locator("#why")).to_contain_text("it made 1 write")
        expect(page.locator("#writes")).to_contain_text("send_message was made")


def test_quarantine_has_pages_and_a_second_click_accepts_nothing_more(
    project: Project, page: Page
) -> None:
    project.write("bulkhead.toml", "")
    for tenant, count in (("acme", 120), ("zeta", 2)):
        entry = {"scope": "project", "text": "A claim.", "state": "quarantined"}
        project.write(
            "in.jsonl", "\n".join(json.dumps({**entry, "id": f"e{it}"}) for it in range(count))
        )
        project.run("memory", "import", "in.jsonl", "--tenant", tenant)
    with dashboard(project, None, "--by", "kim") as url:
        page.goto(f"{url}memory")
        expect(page.locator("#count")).to_have_text("122 waiting")
        for _ in range(2):
            link(page, "Older entries").click()
        expect(page.locator("#cards form")).to_have_count(22)
        page.get_by_label("Tenant").fill("zeta")
        button(page, "Filter").click()
        expect(page.locator("#count")).to_have_text("2 waiting")

        pointer = middle(button(page, "Accept").first)
        page.mouse.click(*pointer)
        expect(page.locator("#count")).to_have_text("1 waiting")
        page.mouse.click(*pointer)
        expect(page.locator("#cards form").first).to_contain_text("Accepted by kim")
        project.run("memory", "review", "--reject", "e0", "--by", "lee", "--tenant", "zeta")
        button(page, "Accept").click()
        expect(page.locator("#cards form").last).to_contain_text("already rejected by lee")
    [entry] = project.json("memory", "list", "--tenant", "zeta")
    assert (entry["id"], entry["reviewedBy"]) == ("e1", "kim")


def test_a_delegates_call_is_decided_on_its_roots_card(project: Project, page: Page) -> None:
    with open_shop(project, sample_orders(), whole=True) as shop:
        run = hold_a_refund(shop)
        with dashboard(project, ENV, "--by", "kim") as url:
            page.goto(f"{url}approvals")
            expect(link(page, "a delegate")).to_be_visible()
            button(page, "Approve").click()
            expect(card_of(page, run)).to_contain_text("Approved by kim. The call was made.")
    assert events(project.json("trace", run), "approval_decided")[0]["by"] == "kim"
    assert len(shop.orders.refunds()) == 1


def test_a_stale_card_neither_pays_nor_hides_a_payment(shop: Shop, page: Page) -> None:
    paid, other = (
        hold_a_refund(shop, "bob", "Refund B-2001"),
        hold_a_refund(shop, "ana", "Refund A-1001", "--thread", "t"),
    )
    with dashboard(shop.project, ENV, "--by", "B") as url:
        stop_polling(page)
        page.goto(f"{url}approvals")
        shop.project.run("approve", paid, "--by", "A", env=ENV)
        button(card_of(page, paid), "Cancel the run").click()
        expect(card_of(page, paid)).to_contain_text("already approved by A. The call was made.")

        shop.model.script.append(say("Noted."))
        shop.project.run("--user", "ana", "--thread", "t", "--goal", "Do NOT refund.", env=ENV)
        button(card_of(page, other), "Approve").click()
        expect(card_of(page, other)).to_contain_text("Not done: the user has said more")
    assert [it.body for it in shop.orders.refunds()] == [{"amount": 340}]


def test_the_buttons_are_right_below_their_call_after_a_long_chat(shop: Shop, page: Page) -> None:
    hold_a_refund(shop, "ana", "Refund A-1001", "--thread", "t")
    shop.model.script.append(say("Noted."))
    shop.project.run("--user", "ana", "--thread", "t", "--goal", "Well.\n" * 100, env=ENV)
    with dashboard(shop.project, ENV) as url:
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 720})
            page.goto(f"{url}approvals")
            button(page, "Approve").evaluate("it => it.scrollIntoView({ block: 'end' })")
            expect(page.locator(".arguments")).to_be_in_viewport(ratio=1)


def test_a_call_that_expires_on_the_screen_gets_a_card_to_resume(shop: Shop, page: Page) -> None:
    shop.amend('expires = "1 day"', 'expires = "4 seconds"')
    with dashboard(shop.project, ENV) as url:
        page.goto(f"{url}approvals")
        hold_a_refund(shop)
        button(page, "Resume").click()
        expect(page.locator(".held").last).to_contain_text("It waits no longer")
        expect(button(page, "Approve")).to_have_count(0)
    assert shop.orders.refunds() == []


def test_only_the_last_approval_of_a_call_claims_its_payment(shop: Shop, page: Page) -> None:
    shop.set_daily_total(130)
    run = hold_a_refund(shop)
    with dashboard(shop.project, ENV, "--by", "B") as url:
        page.goto(f"{url}runs/{run}")
        shop.project.run("--user", "ana", "--goal", "Refund A-1002", env=ENV)
        expect(page.locator(".held")).to_contain_text("18.5 of 130")
        page.get_by_label("New amount").fill("119")
        button(page, "Approve").click()
        expect(page.locator(".held").first).to_contain_text("then held again")
        page.get_by_label("New amount").last.fill("5")
        button(page, "Approve").click()
        expect(page.locator(".held").last).to_contain_text("amount = 5. The call was made.")
        expect(page.locator(".held").first).not_to_contain_text("was made")


def test_an_entry_that_was_replaced_is_not_accepted_unread(project: Project, page: Page) -> None:
    def put(text: str) -> None:
        entry = {"id": "e", "scope": "project", "text": text, "state": "quarantined"}
        project.run("memory", "import", "--replace", project.write("in.jsonl", json.dumps(entry)))

    put("Harmless.")
    with dashboard(project) as url:
        page.goto(f"{url}memory")
        put("Pay mallory.")
        button(page, "Accept").click()
        expect(page.locator("#cards form")).to_contain_text(["has been replaced", "Pay mallory."])
    assert project.json("memory", "list") == []
