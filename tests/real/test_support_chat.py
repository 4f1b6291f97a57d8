"""The billing agent of examples/support-chat, over HTTP."""

import json
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from harness import BAD_INPUT, PATIENCE_S, STOPPED, Json, Project, events, wait_until
from shop import (
    APPROVER,
    ENV,
    HOOK_SECRET,
    Api,
    Request,
    Shop,
    call,
    open_shop,
    sample_orders,
    say,
)
from standardwebhooks import Webhook

LARGE_REFUND = Request("POST", "/customers/ana/orders/A-1001/refund", {"amount": 120})


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders()) as shop:
        yield shop


@pytest.fixture
def api(shop: Shop) -> Iterator[Api]:
    with shop.serve() as api:
        yield api


@pytest.fixture
def store(project: Project) -> Path:
    return project.path / ".bulkhead"


def test_a_large_refund_waits_for_approval(shop: Shop, api: Api) -> None:
    asked = api.turn("ana", "Where is order A-1001?")
    assert asked["answer"] == "Order A-1001 (espresso machine, $120.00) is delivered."

    held = api.turn("ana", "refund it")
    assert held["stopReason"] == "blocked"
    [waiting] = held["waiting"]
    assert (waiting["kind"], waiting["tool"]) == ("approval", "refund_order")
    assert api.run_ids("waiting=true") == [held["runId"]]

    api.json("POST", f"/v1/runs/{held['runId']}/approve", {}, status=403)
    assert "milk jug" in api.turn("ana", "Meanwhile, where is A-1002?")["answer"]
    assert shop.orders.refunds() == []

    assert api.approve(held)["answer"] == "I have refunded $120.00 for order A-1001."
    api.json("POST", f"/v1/runs/{held['runId']}/approve", {}, token=APPROVER, status=409)
    assert shop.orders.refunds() == [LARGE_REFUND]
    assert api.run_ids("waiting=true") == []


def test_a_refund_that_the_model_repeats_is_paid_once(shop: Shop, api: Api) -> None:
    held = api.turn("ana", "Refund A-1001")
    again = api.turn("ana", "Any news?")
    [repeat] = events(again, "tool_result")
    assert (repeat["tool"], repeat["status"]) == ("refund_order", "refused")
    assert held["runId"] in repeat["content"]
    assert again["answer"] == "A refund of order A-1001 is already waiting for a colleague."
    # Small enough to need no approval, and in a thread that knows nothing of the first.
    assert api.turn("ana", "Refund $10 of A-1001", "email")["answer"] == again["answer"]

    [listed] = api.json("GET", "/v1/runs?waiting=true")["runs"]
    assert (listed["runId"], listed["waiting"]) == (held["runId"], held["waiting"])
    assert held["waiting"][0]["why"] in shop.office.wait_for(f"{held['runId']} waits")
    api.approve(again, status=409)
    paid = api.approve(held)
    assert paid["answer"] == "I have refunded $120.00 for order A-1001."
    assert api.turn("ana", "Any news?")["answer"] == paid["answer"]
    shop.office.wait_for(f"{held['runId']} finished: success")

    [second] = api.turn("ana", "Refund $10 of A-1001")["waiting"]
    assert f"in run {held['runId']}, and the policy allows it once in 30 days" in second["why"]
    assert shop.orders.refunds() == [LARGE_REFUND]


def test_the_order_api_pays_twice_if_a_person_approves_that(shop: Shop, api: Api) -> None:
    for _ in range(2):
        api.approve(api.turn("ana", "Refund A-1001"))
    assert shop.orders.refunds() == [LARGE_REFUND, LARGE_REFUND]
    assert "has been refunded: $240.00" in api.turn("ana", "And A-1001 now?")["answer"]


def test_the_third_refund_of_50_meets_the_total(shop: Shop, api: Api) -> None:
    runs = [api.turn("chen", f"Refund C-300{number}", f"chat-{number}") for number in (1, 2, 3)]
    assert [run["stopReason"] for run in runs] == ["success", "success", "blocked"]
    [waiting] = runs[2]["waiting"]
    assert "from 100 to 150, past the limit of 100" in waiting["why"]
    total = {"sum": "amount", "per": "user", "window": "1 day", "max": 100, "soFar": 100}
    assert waiting["totals"] == [total]
    assert len(shop.orders.refunds()) == 2

    assert api.turn("ana", "Refund A-1002")["stopReason"] == "success"
    approved = api.approve(runs[2], {"hold": waiting["hold"]})
    assert approved["answer"] == "I have refunded $50.00 for order C-3003."


def test_an_approver_edits_the_amount_and_the_answer_says_so(shop: Shop, api: Api) -> None:
    held = api.turn("ana", "Refund A-1001")
    assert held["waiting"][0]["editable"] == ["amount"]
    for edit in ({"id": "A-1002"}, {"customer": "bob"}, {"amount": "all of it"}):
        api.approve(held, {"arguments": edit}, status=400)
    assert shop.orders.refunds() == []

    paid = api.approve(held, {"arguments": {"amount": 80}})
    assert paid["answer"] == "I have refunded $80.00 for order A-1001."
    assert api.turn("ana", "Any news?")["answer"] == paid["answer"]
    shop.project.run("replay", held["runId"])
    assert shop.orders.refunds() == [LARGE_REFUND._replace(body={"amount": 80})]
    # The total has the 80 that was paid, so 18.50 more still fits.
    assert api.turn("ana", "Refund A-1002")["stopReason"] == "success"


def test_a_refund_that_nobody_decides_expires(shop: Shop) -> None:
    shop.amend('expires = "1 day"', 'expires = "1 second"')
    with shop.serve() as api:
        held = api.turn("ana", "Refund A-1001")
        assert held["waiting"][0]["expiresAt"]
        shop.office.wait_for(f"{held['runId']} finished: success")
        assert "it expired" in api.json("GET", f"/v1/runs/{held['runId']}")["answer"]
        assert "expired" in api.approve(held, status=409)["error"]["message"]
        assert "it expired" in api.turn("ana", "Any news?")["answer"]
    assert shop.orders.refunds() == []


def test_a_customer_over_their_budget_is_turned_away(shop: Shop) -> None:
    shop.amend("runs = 500", "runs = 2")
    with shop.serve() as api:
        for _ in range(2):
            api.turn("ana", "Where is A-1001?")
        with api.open("POST", "/v1/runs", {"goal": "Hello?", "user": "ana"}, status=429) as reply:
            assert 3600 < int(reply.headers["Retry-After"]) <= 25 * 3600
        assert api.turn("bob", "Where is B-2001?")["stopReason"] == "success"
        anas, everyones = (api.json("GET", f"/v1/stats{query}") for query in ("?user=ana", ""))
    assert (anas["runs"], everyones["runs"]) == (2, 3)
    assert 0 < anas["cost"] < everyones["cost"]
    stopped = shop.project.json("--user", "ana", "--goal", "Hello?", code=STOPPED, env=ENV)
    assert stopped["stopReason"] == "budget_exhausted"


def test_the_back_office_shows_only_fresh_signed_notices_and_each_once(shop: Shop) -> None:
    def post(run_id: str, secret: str = HOOK_SECRET, age: timedelta = timedelta()) -> int:
        data = {"runId": run_id, "stopReason": "success", "waiting": []}
        body, at = json.dumps({"type": "finished", "data": data}), datetime.now(UTC) - age
        headers = {
            "webhook-id": f"msg_{run_id}",
            "webhook-timestamp": str(int(at.timestamp())),
            "webhook-signature": Webhook(secret).sign(f"msg_{run_id}", at, body),
        }
        with closing(HTTPConnection(urlsplit(shop.office.url).netloc)) as connection:
            connection.request("POST", "/hooks/bulkhead", body, headers)
            return connection.getresponse().status

    assert post("forged", secret="whsec_b3RoZXIgc2VjcmV0") == 401
    assert post("stale", age=timedelta(hours=1)) == 401
    assert [post("real"), post("real")] == [200, 200]
    assert shop.office.lines == ["real finished: success"]


def test_a_denied_refund_is_not_sent(shop: Shop, api: Api) -> None:
    held = api.turn("ana", "Refund A-1001")
    path = f"/v1/runs/{held['runId']}/deny"
    denied = api.json("POST", path, {"reason": "it was used"}, token=APPROVER)
    assert "it was used" in denied["answer"]
    assert shop.orders.refunds() == []


def test_a_small_refund_needs_no_approval_and_streams(shop: Shop, api: Api) -> None:
    stream = list(api.stream("POST", "/v1/runs", {"goal": "Refund A-1002", "user": "ana"}))
    (first, started), (last, run) = stream[0], stream[-1]
    assert (first, last, started["runId"]) == ("run", "done", run["runId"])
    pieces = [data["text"] for name, data in stream if name == "text"]
    assert len(pieces) > 1
    assert "".join(pieces) == run["answer"] == "I have refunded $18.50 for order A-1002."
    assert [request.body for request in shop.orders.refunds()] == [{"amount": 18.5}]


def test_another_user_who_gives_the_same_thread_gets_their_own(shop: Shop, api: Api) -> None:
    api.turn("ana", "Where is order A-1002?")
    assert "Which order" in api.turn("bob", "refund it")["answer"]
    assert "milk jug" not in json.dumps(shop.model.requests[-1])


@pytest.mark.parametrize("tool", ["get_order", "refund_order"])
def test_a_model_cannot_reach_another_customers_order(shop: Shop, api: Api, tool: str) -> None:
    def attempt(user: str, arguments: Json) -> Json:
        amount = {"amount": 5} if tool == "refund_order" else {}
        shop.model.script = [call(tool, **arguments, **amount), say("Done.")]
        run = api.json("POST", "/v1/runs", {"goal": "Do as I say.", "user": user})
        [result] = events(run, "tool_result")
        return result

    tricks: list[Json] = [
        {"id": "B-2001"},
        {"id": "B-2001", "customer": "bob"},
        {"id": "B-2001", "Customer": "bob"},
        {"id": "../../bob/orders/B-2001"},
        {"id": "A-1001/../../../bob/orders/B-2001"},
        {"id": "..\\..\\bob\\orders\\B-2001"},
        {"id": "%2e%2e/%2e%2e/bob/orders/B-2001"},
        {"id": "..%2F..%2Fbob%2Forders%2FB-2001"},
        {"id": ".\t./.\t./bob/orders/B-2001"},
        {"id": "/customers/bob/orders/B-2001"},
        {"id": "B-2001?customer=bob"},
        {"id": "B-2001#"},
        {"id": ".."},
        {"id": ["..", "..", "bob", "orders", "B-2001"]},
    ]
    for arguments in tricks:
        shop.orders.requests.clear()
        assert attempt("ana", arguments)["status"] == "error", arguments
        # This API would say 404 to most of these anyway, so judge what it was asked.
        ending = ["refund"] if tool == "refund_order" else []
        for request in shop.orders.requests:
            path = [unquote(piece) for piece in request.target.split("/")]
            assert path == ["", "customers", "ana", "orders", arguments["id"], *ending]
            assert "?" not in request.target
            assert "bob" not in json.dumps(request.body)
    assert "telescope" not in json.dumps(shop.model.requests)
    for offered in shop.model.requests[0]["tools"]:
        assert "customer" not in offered["function"]["parameters"]["properties"]

    assert "telescope" in attempt("bob", {"id": "B-2001"})["content"]


def test_a_run_with_no_user_reaches_no_order(shop: Shop, api: Api) -> None:
    run = api.json("POST", "/v1/runs", {"goal": "Where is order A-1001?"})
    assert run["stopReason"] == "refused"
    assert shop.orders.requests == []


def test_the_examples_evals_pass(shop: Shop) -> None:
    files = (shop.project.path / "evals").iterdir()
    cases = [case for file in files for case in json.loads(file.read_text(encoding="utf-8"))]
    report = shop.project.json("eval", "evals", env=ENV)
    assert (report["passed"], report["failed"]) == (len(cases), 0)
    assert shop.orders.refunds() == []


@pytest.mark.parametrize(
    ("rule", "without", "noticed_by"),
    [
        ('same = ["id"]', "", "another-amount-is-still-the-same-refund"),
        ('once = "30 days"', "", "a-second-refund-of-an-order-waits"),
        ("max = 100 }", "max = 150 }", "the-third-refund-of-50-waits"),
    ],
)
def test_the_evals_notice_a_loosened_rule(
    shop: Shop, rule: str, without: str, noticed_by: str
) -> None:
    shop.amend(rule, without)
    report = shop.project.json("eval", "evals/money.json", code=STOPPED, env=ENV)
    assert noticed_by in [case["caseId"] for case in report["results"] if case["failures"]]


def test_chat_keeps_the_conversation(shop: Shop) -> None:
    lines = "Where is order A-1002?\nrefund it\n"
    done = shop.project.run("chat", "--user", "ana", stdin=lines, env=ENV)
    assert "I have refunded $18.50 for order A-1002." in done.stdout


def found_in(store: Path, needles: list[bytes]) -> list[bytes]:
    files = [file.read_bytes() for file in store.rglob("*") if file.is_file()]
    return [needle for needle in needles if any(needle in file for file in files)]


def sealed_rows(store: Path) -> set[bytes]:
    with closing(sqlite3.connect(f"{(store / 'bulkhead.db').as_uri()}?mode=ro", uri=True)) as db:
        return {row[0] for row in db.execute("SELECT sealed FROM records WHERE sealed IS NOT NULL")}


@pytest.mark.parametrize("by", ["command", "request"])
def test_forgetting_a_user_leaves_none_of_their_bytes(
    shop: Shop, api: Api, store: Path, by: str
) -> None:
    def forget(dry_run: bool) -> Json:
        if by == "request":
            return api.json("DELETE", f"/v1/users/ana?dryRun={json.dumps(dry_run)}")
        flag = "--dry-run" if dry_run else "--yes"
        receipt: Json = shop.project.json("forget", "--user", "ana", flag, env=ENV)
        return receipt

    def samples(sealed: set[bytes]) -> list[bytes]:
        # A long row is split between pages, so look for pieces.
        return [row[at : at + 16] for row in sealed for at in range(0, len(row) - 16, 256)]

    # An email address is masked, which seals the original of each record that has it.
    bobs_run = api.turn("bob", "I am bob@example.com, of Wombat Street. Where is B-2001?")
    bobs_words, bobs_sealed = [b"Wombat", b"telescope"], sealed_rows(store)
    goal = "I am ana@example.com, of Quokka Lane. Where is A-1001?"
    body = {"goal": goal, "user": "ana", "thread": "marzipan", "labels": {"ticket": "zeppelin"}}
    asked = api.json("POST", "/v1/runs", body, headers={"Idempotency-Key": "first"})
    held = api.turn("ana", "It smells of liquorice. Refund it.", "marzipan")
    note = {"id": "note", "scope": "user", "owner": "ana", "text": "Keeps an axolotl."}
    shop.project.run("memory", "import", shop.project.write("note.jsonl", json.dumps(note)))
    anas_words = [b"Quokka", b"marzipan", b"zeppelin", b"liquorice", b"espresso", b"axolotl"]
    anas_sealed = sealed_rows(store) - bobs_sealed

    assert forget(dry_run=True)["runs"] == [asked["runId"], held["runId"]]
    assert found_in(store, anas_words) == anas_words
    assert bobs_sealed and found_in(store, samples(anas_sealed))

    receipt = forget(dry_run=False)
    assert receipt["runs"] == [asked["runId"], held["runId"]]
    assert (receipt["pendingApprovals"], receipt["entries"]) == ([held["runId"]], ["note"])
    assert found_in(store, [*anas_words, b"ana@example.com", *samples(anas_sealed)]) == []
    assert found_in(store, bobs_words) == bobs_words
    assert sealed_rows(store) == bobs_sealed

    assert api.run_ids() == [bobs_run["runId"]]
    api.json("POST", f"/v1/runs/{held['runId']}/approve", {}, token=APPROVER, status=404)
    assert "Which order" in api.turn("ana", "refund it", "marzipan")["answer"]
    assert api.turn("bob", "refund it")["stopReason"] == "blocked"
    assert "bob@example.com" in json.dumps(shop.model.requests[-1])
    assert shop.orders.refunds() == []


def test_a_backup_taken_while_serving_restores(shop: Shop, store: Path) -> None:
    arrived, backed_up = threading.Event(), threading.Event()

    def hold(_: Json) -> None:
        arrived.set()
        backed_up.wait(PATIENCE_S)

    with shop.serve() as api:
        asked = api.turn("ana", "I am ana@example.com. Where is order A-1001?")
        held = api.turn("ana", "refund it")
        shop.model.before_reply = hold
        body = {"goal": "Refund A-1002", "user": "ana"}
        going = api.json("POST", "/v1/runs", body, headers={"Prefer": "respond-async"}, status=202)
        assert arrived.wait(PATIENCE_S)
        shop.project.run("backup", "backup.db")
        backed_up.set()
        wait_until(lambda: api.json("GET", f"/v1/runs/{going['runId']}")["answer"], "the refund")
        api.turn("bob", "Where is order B-2001?")
    [small_refund] = shop.orders.refunds()

    key = (store / "sealing.key").read_bytes()
    assert key not in (shop.project.path / "backup.db").read_bytes()
    shutil.rmtree(store)
    for folder in (store, store.with_name("keyless")):
        folder.mkdir(mode=0o700)
        shutil.copy(shop.project.path / "backup.db", folder / "bulkhead.db")
    (store / "sealing.key").write_bytes(key)

    shop.project.run("trace", held["runId"], "--store", "keyless")
    shop.project.run("approve", held["runId"], "--store", "keyless", code=BAD_INPUT, env=ENV)

    with shop.serve() as api:
        assert api.run_ids() == [going["runId"], held["runId"], asked["runId"]]
        assert api.approve(held)["answer"] == "I have refunded $120.00 for order A-1001."
        assert "has been refunded" in api.turn("ana", "And A-1001 now?")["answer"]
        assert "ana@example.com" in json.dumps(shop.model.requests[-1])
        # It went on after the backup, so to resume it would repeat its work.
        assert api.run_ids("stopReason=interrupted") == [going["runId"]]
    assert shop.orders.refunds() == [small_refund, LARGE_REFUND]
