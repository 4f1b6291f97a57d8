"""A run's spans, as a real Phoenix server shows them."""

import json
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import WORK, Json, Project, events, free_port, running, wait_until

pytestmark = pytest.mark.slow

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url: str) -> bytes | None:
    try:
        with DIRECT.open(url, timeout=30) as response:
            return bytes(response.read())
    except OSError:
        return None


@pytest.fixture
def phoenix(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a server with no traces in it."""
    data: Path = tmp_path_factory.mktemp("phoenix")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_GRPC_PORT": str(free_port()),
        "PHOENIX_WORKING_DIR": str(data),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    }
    with running([WORK / "phoenix/bin/phoenix", "serve"], cwd=data, env=settings) as server:
        server.wait_until(lambda: get(f"{url}/healthz"), "Phoenix to start", timeout=600)
        yield url


def spans_of(phoenix: str, at_least: int) -> list[Json]:
    """Phoenix stores spans some time after it has acknowledged them."""

    def stored() -> list[Json] | None:
        body = get(f"{phoenix}/v1/projects/default/spans")
        spans: list[Json] = json.loads(body)["data"] if body else []
        return spans if len(spans) >= at_least else None

    return sorted(wait_until(stored, f"{at_least} spans"), key=lambda span: span["start_time"])


def test_a_run_is_one_tree_with_its_token_counts(project: Project, phoenix: str) -> None:
    project.copy_example()
    run = project.json(env={"OTEL_EXPORTER_OTLP_ENDPOINT": phoenix})

    spans = spans_of(phoenix, at_least=4)
    (root,) = (span for span in spans if span["parent_id"] is None)
    children = [span for span in spans if span is not root]
    assert root["name"].startswith("invoke_agent ")
    assert [span["name"].split()[0] for span in children] == ["chat", "execute_tool", "chat"]
    assert children[1]["name"] == "execute_tool lookup_policy"
    assert {span["parent_id"] for span in children} == {root["context"]["span_id"]}
    assert {span["context"]["trace_id"] for span in children} == {root["context"]["trace_id"]}

    # The kinds and `llm.*` are what Phoenix made of the GenAI attributes.
    assert [span["span_kind"] for span in (root, *children)] == ["AGENT", "LLM", "TOOL", "LLM"]
    shown = [
        [span["attributes"][f"llm.token_count.{part}"] for part in ("prompt", "completion")]
        for span in children
        if span["span_kind"] == "LLM"
    ]
    usages = [chat["usage"] for chat in events(run, "model_call")]
    assert shown == [[usage["inputTokens"], usage["outputTokens"]] for usage in usages]
    assert all(count > 0 for counts in shown for count in counts)

    assert run["answer"] not in json.dumps(spans), "content is off by default"
