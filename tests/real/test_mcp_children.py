"""How many children a server has, whose they are, and `serve` while one is down."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from children import child, living, serving, shared
from harness import WAITING, Project, call, wait_until
from mcp_tools import DONE, PATIENT, READS


def wait_for_just(project: Project, *children: str) -> None:
    wait_until(lambda: living(project) == set(children), "the others to end", timeout=20)


class TestPer:
    CALLERS = (
        {"tenant": "north", "user": "ana"},
        {"tenant": "north", "user": "bob"},
        {"tenant": "north"},
        {"tenant": "south", "user": "ana"},
    )

    # Callers with the same number share a child.
    @pytest.mark.parametrize(
        ("per", "groups"),
        [("", [0, 0, 0, 0]), ('per = "tenant"', [0, 0, 0, 3]), ('per = "user"', [0, 1, 2, 3])],
        ids=["all", "tenant", "user"],
    )
    def test_who_shares_a_child(self, project: Project, per: str, groups: list[int]) -> None:
        project.script(child() + READS + per, DONE)
        with serving(project) as gateway:
            children = [gateway.of(**it).succeeds("who") for it in self.CALLERS * 2]
        assert [children.index(it) for it in children] == groups * 2

    def test_the_longest_idle_makes_room(self, project: Project) -> None:
        project.script(child() + READS + 'per = "user"\nmax_children = 2', DONE)
        with serving(project) as gateway:
            users = ["ana", "bob", "ana", "cem"]
            ana, bob, _, cem = [gateway.of(user=it).succeeds("who") for it in users]
            wait_for_just(project, ana, cem)
            assert gateway.of(user="ana").succeeds("who") == ana
            assert gateway.of(user="bob").succeeds("who") not in (ana, bob, cem)

    def test_more_users_at_once_than_children_are_all_served(self, project: Project) -> None:
        project.script(child() + READS + 'per = "user"\nmax_children = 2', DONE)
        with serving(project) as gateway, ThreadPoolExecutor(6) as pool:
            children = pool.map(lambda user: gateway.of(user=user).succeeds("who"), "abcdef")
            assert len(set(children)) == 6
            wait_until(lambda: len(living(project)) <= 2, "the others to end", timeout=20)

    def test_an_idle_child_ends_and_a_busy_one_does_not(self, project: Project) -> None:
        project.script(child() + READS + 'per = "user"\nidle_s = 1', DONE)
        with serving(project) as gateway, ThreadPoolExecutor() as pool:
            busy = pool.submit(gateway.of(user="ana").succeeds, "meet", count=2)
            [ana] = wait_until(lambda: list(shared(project).glob("*.met")), "Ana's call")
            bob = gateway.of(user="bob").succeeds("who")
            wait_for_just(project, ana.stem)
            assert gateway.of(user="bob").succeeds("meet", count=2) != bob
            assert busy.result() == ana.stem
            wait_for_just(project)


@pytest.mark.parametrize("per", ["", 'per = "tenant"'], ids=["all", "tenant"])
@pytest.mark.parametrize("sandbox", [True, False], ids=["sandboxed", "unsandboxed"])
def test_three_processes_take_three_calls_at_once(
    project: Project, sandbox: bool, per: str
) -> None:
    project.script(child(sandbox=sandbox) + READS + f"processes = 3\n{per}", DONE)
    with serving(project) as gateway, ThreadPoolExecutor(6) as pool:
        # Another starts only when all are busy.
        assert gateway.succeeds("who") == gateway.succeeds("who")
        # None of these returns until three children are in one, and there must be no fourth.
        children = pool.map(lambda _: gateway.succeeds("meet", count=3), range(6))
        assert len(set(children)) == 3


class TestAChildThatAsksAndNeverReads:
    def test_the_next_call_replaces_it(self, project: Project) -> None:
        project.script(child() + READS + PATIENT, DONE)
        with serving(project) as gateway:
            first = gateway.succeeds("who")
            gateway.fails("flood")
            second = gateway.succeeds("who")
            assert second != first
            wait_for_just(project, second)


class TestAServerThatIsDown:
    TABLES = child() + READS + 'prefix = "other_"\n' + child("--fragile")

    def test_serve_goes_on_and_offers_its_tools_once_it_is_up(self, project: Project) -> None:
        project.script(self.TABLES + READS, DONE)
        outage = project.write("shared/outage", "")
        with serving(project) as gateway:
            assert "the database is away" in gateway.api.server.output()
            assert gateway.tools() & {"who", "other_who"} == {"other_who"}
            other = gateway.succeeds("other_who")
            outage.unlink()
            wait_until(lambda: "who" in gateway.tools(), "its tools")
            assert gateway.succeeds("who") != other
            assert gateway.succeeds("other_who") == other

    @pytest.mark.parametrize("caller", ["agent", "gateway"])
    def test_a_decision_gets_503_until_it_is_up(self, project: Project, caller: str) -> None:
        note = shared(project) / "note.txt"
        project.script(self.TABLES, call("write", path=str(note)), DONE)
        if caller == "agent":
            held = project.json(code=WAITING)
        else:
            with serving(project) as gateway:
                held = gateway.call("write", 202, path=str(note))

        outage = project.write("shared/outage", "")
        with serving(project) as gateway:
            api, run = gateway.api, f"/v1/runs/{held['runId']}"
            for decision in ("approve", "deny"):
                api.json("POST", f"{run}/{decision}", {}, status=503)
            assert [it["kind"] for it in api.json("GET", run)["waiting"]] == ["approval"]
            assert not note.exists()

            outage.unlink()
            wait_until(lambda: "write" in gateway.tools(), "its tools")
            assert api.json("POST", f"{run}/approve", {})["stopReason"] == "success"
        assert note.read_text() == "written"
