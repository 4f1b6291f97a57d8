"""The support chat's `useChat` page, in headless Chromium.

The page passes each thread that it loads through the AI SDK's `validateUIMessages`.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import pytest
from harness import PATIENCE_S, WORK, Json, Project
from playwright.sync_api import Browser, Locator, Page, expect
from shop import (
    APPROVER,
    TOKEN,
    Api,
    Request,
    Shop,
    ShopBackend,
    call,
    in_background,
    open_shop,
    sample_orders,
    say,
)

BUILT = WORK / "chat-page"
DELIVERED = "Order A-1001 (espresso machine, $120.00) is delivered."
REFUNDED = "I have refunded $120.00 for order A-1001."
LOOKED_UP, HELD, PAID = "get_order Done", "refund_order Waits for approval", "refund_order Done"


@dataclass
class Chat:
    page: Page
    api: Api

    def send(self, text: str) -> None:
        self.page.get_by_label("Message").fill(text)
        self.page.get_by_role("button", name="Send").click()

    def shows(self, *lines: str) -> None:
        """Exactly these texts and calls, with no stream open and no error."""
        expect(self.lines).to_have_text(list(lines))
        expect(self.page.get_by_role("log")).to_have_attribute("aria-busy", "false")
        expect(self.page.get_by_role("alert")).to_have_count(0)

    @property
    def lines(self) -> Locator:
        return self.page.locator("article p, article summary")

    def held_run(self) -> Json:
        [run_id] = self.api.run_ids("waiting=true")
        return {"runId": run_id}


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders()) as shop:
        yield shop


@pytest.fixture
def chat(browser: Browser, shop: Shop) -> Iterator[Chat]:
    """Fails the test on a script's error."""
    backend = ShopBackend(0, BUILT, "", TOKEN)
    errors: list[str] = []
    with (
        in_background(backend),
        shop.serve("--allow-origin", backend.url) as api,
        closing(browser.new_page()) as page,
    ):
        backend.api = api.url
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(backend.url)
        yield Chat(page, api)
    assert errors == []


def test_a_refund_waits_across_a_reload_and_is_answered_once_approved(
    shop: Shop, chat: Chat
) -> None:
    chat.send("Where is order A-1001?")
    first = ("Where is order A-1001?", LOOKED_UP, DELIVERED)
    chat.shows(*first)
    chat.lines.get_by_text("get_order").click()
    expect(chat.page.locator("details[open]")).to_contain_text('{"id":"A-1001"}')
    expect(chat.page.locator("details[open]")).to_contain_text("espresso machine")

    chat.send("Refund it")
    chat.shows(*first, "Refund it", LOOKED_UP, HELD)
    with chat.page.expect_request_finished(lambda request: request.url.endswith("/stream")):
        chat.page.reload()
    chat.shows(*first, "Refund it", LOOKED_UP, HELD)
    assert shop.orders.refunds() == []

    chat.api.approve(chat.held_run())
    chat.shows(*first, "Refund it", LOOKED_UP, PAID, REFUNDED)
    # A body that is no form would be None.
    refund = Request("POST", "/customers/ana/orders/A-1001/refund", {"amount": 120})
    assert shop.orders.refunds() == [refund]


def test_the_page_follows_a_turn_that_is_slow_after_its_approval(shop: Shop, chat: Chat) -> None:
    chat.send("Refund A-1001")
    chat.shows("Refund A-1001", LOOKED_UP, HELD)
    may_answer = threading.Event()

    def hold(_: Json) -> None:
        may_answer.wait(PATIENCE_S)

    shop.model.before_reply = hold
    path, at_once = f"/v1/runs/{chat.held_run()['runId']}/approve", {"Prefer": "respond-async"}
    chat.api.json("POST", path, {}, token=APPROVER, headers=at_once, status=202)
    chat.shows("Refund A-1001", LOOKED_UP, PAID)
    may_answer.set()
    chat.shows("Refund A-1001", LOOKED_UP, PAID, REFUNDED)


def test_a_denial_shows_in_its_turn_after_the_chat_has_gone_on(shop: Shop, chat: Chat) -> None:
    chat.send("Refund A-1001")
    chat.shows("Refund A-1001", LOOKED_UP, HELD)
    chat.send("Where is order A-1001?")
    later = ("Where is order A-1001?", LOOKED_UP, DELIVERED)
    chat.shows("Refund A-1001", LOOKED_UP, HELD, *later)

    shop.model.script = [say("Sorry, no.")]
    chat.api.json("POST", f"/v1/runs/{chat.held_run()['runId']}/deny", {}, token=APPROVER)
    chat.shows("Refund A-1001", LOOKED_UP, "refund_order Not allowed", "Sorry, no.", *later)
    assert shop.orders.refunds() == []


def test_a_reload_in_a_slow_turn_picks_the_stream_up(shop: Shop, chat: Chat) -> None:
    may_answer = threading.Event()

    def hold(request: Json) -> None:
        if request["messages"][-1]["role"] == "tool":
            may_answer.wait(PATIENCE_S)

    shop.model.before_reply = hold
    chat.send("Where is order A-1001?")
    expect(chat.lines).to_have_text(["Where is order A-1001?", LOOKED_UP])
    with chat.page.expect_response("**/v1/ui/chat/web/stream") as resumed:
        chat.page.reload()
    assert resumed.value.status == 200
    expect(chat.page.get_by_role("log")).to_have_attribute("aria-busy", "true")

    # So the answer can come by the stream alone.
    chat.page.route("**/v1/threads/*", lambda route: route.abort())
    may_answer.set()
    chat.shows("Where is order A-1001?", LOOKED_UP, DELIVERED)
    assert len(chat.api.run_ids()) == 1
    assert len(shop.model.requests) == 2


def test_the_user_sees_their_own_address_and_no_mask(shop: Shop, chat: Chat) -> None:
    asked, answer = "Write to ana@example.com", "I will write to ana@example.com."
    shop.model.script = [call("get_order", id="ana@example.com"), say(answer)]
    chat.send(asked)
    # From the stream, and then from the thread.
    for _ in range(2):
        chat.shows(asked, "get_order Failed", answer)
        expect(chat.page.locator("details")).to_contain_text('{"id":"ana@example.com"}')
        chat.page.reload()

    [run_id] = chat.api.run_ids()
    trace = shop.project.run("trace", run_id, "--json").stdout
    assert "[email:" in trace and "ana@example.com" not in trace


def test_markup_stays_text(shop: Shop, chat: Chat) -> None:
    markup = '<img src=x onerror="alert(1)"><b>&amp;</b> ![a](x) **b**'
    shop.model.script = [call("get_order", id=markup), say(markup)]
    chat.send(markup)
    chat.shows(markup, "get_order Failed", markup)
    expect(chat.page.locator("details")).to_contain_text("<b>&amp;</b>")
    expect(chat.page.locator("main img, main b")).to_have_count(0)


def test_the_page_holds_a_token_for_one_thread_and_not_the_backends(chat: Chat) -> None:
    session = chat.page.evaluate("fetch('/session', {method: 'POST'}).then(it => it.text())")
    assert TOKEN not in session
    token = json.loads(session)["token"]

    chat.api.turn("ana", "Where is A-1002?", "email")
    chat.send("Refund A-1001")
    chat.shows("Refund A-1001", LOOKED_UP, HELD)
    threads = chat.api.json("GET", "/v1/threads", token=token)["threads"]
    assert [thread["id"] for thread in threads] == ["web"]
    chat.api.json(
        "POST", f"/v1/runs/{chat.held_run()['runId']}/approve", {}, token=token, status=403
    )


def test_a_page_of_another_origin_is_blocked(shop: Shop, chat: Chat) -> None:
    other = ShopBackend(0, BUILT, chat.api.url, TOKEN)
    with in_background(other):
        with chat.page.expect_console_message(lambda line: "CORS policy" in line.text):
            chat.page.goto(other.url)
        expect(chat.page.get_by_role("alert")).to_contain_text("Failed to fetch")

        # With a good token, a message is stopped before it is sent.
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Refund A-1002"}]}
        request = {
            "method": "POST",
            "headers": {
                "Authorization": f"Bearer {chat.api.user_token('ana', 'web')}",
                "Content-Type": "application/json",
            },
            "body": json.dumps({"id": "web", "messages": [message]}),
        }
        post = "([url, request]) => fetch(url, request).then(it => it.status, String)"
        outcome = chat.page.evaluate(post, [f"{chat.api.url}/v1/ui/chat", request])
    assert outcome == "TypeError: Failed to fetch"
    assert chat.api.run_ids() == []
    assert shop.model.requests == []
