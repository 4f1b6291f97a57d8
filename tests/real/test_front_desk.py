"""examples/support-chat as it is shipped: a front desk that hands over to billing."""

import json
import shutil
from collections.abc import Iterator

import pytest
from harness import Project
from shop import ENV, Api, Request, Shop, open_shop, sample_orders

REFUND = Request("POST", "/customers/ana/orders/A-1001/refund", {"amount": 80})


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders(), whole=True) as shop:
        yield shop


@pytest.fixture
def api(shop: Shop) -> Iterator[Api]:
    with shop.serve() as api:
        yield api


def test_a_refund_held_in_billing_is_approved_after_a_restart_and_replays(shop: Shop) -> None:
    with shop.serve() as api:
        assert "is delivered" in api.turn("ana", "Where is order A-1001?")["answer"]
        held = api.turn("ana", "Refund it")
        [waiting] = held["waiting"]
        assert (waiting["tool"], waiting["arguments"]["customer"]) == ("refund_order", "ana")
        assert "already waiting" in api.turn("ana", "Any news?")["answer"]
        assert api.run_ids("waiting=true") == [held["runId"]]
        shop.office.wait_for(f"{held['runId']} waits")

    with shop.serve() as api:
        paid = api.approve(held, {"arguments": {"amount": 80}})
        assert paid["answer"] == "I have refunded $80.00 for order A-1001."
        api.approve(held, status=409)
        child = api.json("GET", f"/v1/runs/{waiting['childRunId']}")
        assert (child["parentRunId"], child["answer"]) == (held["runId"], paid["answer"])
        assert api.turn("ana", "Where do I find my invoice?")["citations"]

    shop.project.run("export", held["runId"], "-o", "tree.json", "--with-originals")
    for folder in (".bulkhead", "billing"):
        shutil.rmtree(shop.project.path / folder)
    (shop.project.path / "bulkhead.toml").unlink()
    replay = shop.project.json("replay", "tree.json")
    assert [it["identical"] for it in (replay, *replay["children"])] == [True, True]
    assert shop.orders.refunds() == [REFUND]


def test_billings_text_is_streamed_as_the_runs(api: Api) -> None:
    stream = list(api.stream("POST", "/v1/runs", {"goal": "Refund A-1002", "user": "ana"}))
    pieces = [data["text"] for name, data in stream if name == "text"]
    assert len(pieces) > 1
    assert "".join(pieces) == stream[-1][1]["answer"] == "I have refunded $18.50 for order A-1002."


def test_it_answers_from_the_articles_until_one_is_deleted(shop: Shop, api: Api) -> None:
    english = api.turn("ana", "Where do I find my invoice?")
    assert [it["url"] for it in english["citations"]] == ["https://help.example.com/en/invoices"]
    german = api.turn("bob", "Wo finde ich meine Rechnung?")
    [cited] = german["citations"]
    assert cited["title"] == "Rechnungen"
    assert german["answer"].endswith(f"in Ihrem Konto unter Dokumente. [^{cited['id']}]")

    (shop.project.path / "kb/de/rechnungen.md").unlink()
    shop.project.run("memory", "sync")
    assert api.turn("chen", "Wo finde ich meine Rechnung?")["citations"] == []
    assert "Dokumente" not in json.dumps(shop.model.requests[-1])


def test_the_evals_of_both_agents_pass(shop: Shop) -> None:
    assert shop.project.json("eval", "evals", env=ENV)["passed"] == 3
    shop.project.run("eval", "billing/evals", "--manifest", "billing/bulkhead.toml", env=ENV)
    assert shop.orders.refunds() == []
