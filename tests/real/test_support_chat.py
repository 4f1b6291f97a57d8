"""examples/support-chat, over HTTP."""

import json
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest
from harness import BAD_INPUT, PATIENCE_S, Json, Project, events, wait_until
from shop import (
    APPROVER,
    ENV,
    Api,
    Request,
    Shop,
    call,
    open_shop,
    sample_orders,
    say,
)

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

    assert api.approve(held)["answer"] == "I have refunded order A-1001."
    api.json("POST", f"/v1/runs/{held['runId']}/approve", {}, token=APPROVER, status=409)
    assert shop.orders.refunds() == [LARGE_REFUND]
    assert api.run_ids("waiting=true") == []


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
    assert "".join(pieces) == run["answer"] == "I have refunded order A-1002."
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
    cases = json.loads((shop.project.path / "evals/orders.json").read_text(encoding="utf-8"))
    report = shop.project.json("eval", "evals", env=ENV)
    assert (report["passed"], report["failed"]) == (len(cases), 0)
    assert shop.orders.refunds() == []


def test_chat_keeps_the_conversation(shop: Shop) -> None:
    lines = "Where is order A-1002?\nrefund it\n"
    done = shop.project.run("chat", "--user", "ana", stdin=lines, env=ENV)
    assert "I have refunded order A-1002." in done.stdout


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
        assert api.approve(held)["answer"] == "I have refunded order A-1001."
        assert "has been refunded" in api.turn("ana", "And A-1001 now?")["answer"]
        assert "ana@example.com" in json.dumps(shop.model.requests[-1])
        # It went on after the backup, so to resume it would repeat its work.
        assert api.run_ids("stopReason=interrupted") == [going["runId"]]
    assert shop.orders.refunds() == [small_refund, LARGE_REFUND]
