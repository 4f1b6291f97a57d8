"""Public OpenAPI files load as tools, and the requests that those make fit the files.

The arguments are made up from the schemas that the host offers, as a model's would be. Every
request goes to a mock. openapi-core then reads it by the original file, and must find the arguments
in it. It misreads several parameter styles, so those are compared with uritemplate's expansion.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit

import pytest
import yaml
from harness import WORK, Json, Project
from jsonschema import Draft202012Validator
from openapi_core import Config, OpenAPI
from openapi_core.contrib.werkzeug import WerkzeugOpenAPIRequest
from shop import TOKEN, Api, Handler, Server, in_background
from uritemplate import expand
from werkzeug.wrappers import Request

FILES = WORK / "openapi"
METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
SAMPLE = 200
CONFIG = Config(
    # The file itself is not under test, and to check GitHub's is slow.
    spec_validator_cls=None,  # type: ignore[arg-type]
    # Twilio's own formats.
    extra_format_validators=dict.fromkeys(("phone-number", "iso-country-code"), lambda _: True),
)


@dataclass
class Sent:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Recorder(Handler):
    def record(self) -> None:
        assert isinstance(self.server, Mock)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.sent.append(Sent(self.command, self.path, headers, self.read_body()))
        self.send_response(204)
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = record


class Mock(Server):
    def __init__(self) -> None:
        super().__init__(0, Recorder)
        self.sent: list[Sent] = []


@dataclass
class Loaded:
    """`operations` has the path and the method of each, by the name that its tool would have."""

    document: Json
    count: int
    operations: dict[str, tuple[str, str]]
    schemas: dict[str, Json]
    api: Api
    mock: Mock

    def call(self, name: str, arguments: Json) -> Sent:
        outcome = self.api.json("POST", f"/v1/tools/{name}/calls", {"arguments": arguments})
        assert outcome["status"] == "ok", (name, arguments, outcome)
        (sent,) = self.mock.sent
        self.mock.sent.clear()
        return sent


@contextmanager
def load(project: Project, file: Path) -> Iterator[Loaded]:
    text = file.read_text(encoding="utf-8")
    document = json.loads(text) if file.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    listed = [
        (re.sub(r"[^\w-]", "_", item[method]["operationId"])[:64], (path, method))
        for path, item in document["paths"].items()
        for method in METHODS
        if method in item
    ]
    # `readOnly` applies only to fields, but openapi-core refuses this parameter of GitHub's for it.
    document.get("components", {}).get("schemas", {}).get("alert-number", {}).pop("readOnly", None)
    # Of two that come to one name, the first keeps it.
    operations = dict(reversed(listed))
    mock = Mock()
    table = f'[[tools]]\nopenapi = "{file}"\nrequest = {{ url = "{mock.url}" }}\n'
    project.write("bulkhead.toml", f'{table}[policy]\nwrite = "allow"\n')
    serve = project.start("serve", "--port", "0", env={"BULKHEAD_TOKEN": TOKEN})
    with in_background(mock), serve as server:
        api = Api(server.wait_for_output(r"listening on (\S+)\n")[1], server)
        tools = api.json("GET", "/v1/tools")["tools"]
        schemas = {it["name"]: it["parameters"] for it in tools if it["name"] in operations}
        yield Loaded(document, len(listed), operations, schemas, api, mock)


# The first has each character that means something in a URL or a form.
TEXTS = ("a b&c=d+e%f?g#é", "plain", "v1.2.3", "42")
IDS = ("0f" * 12, "0f" * 20, "1.2.3", "api.json", "rdme_1", "/branches/1/categories/guides/a")
FORMATS = {
    "date": "2026-01-31",
    "date-time": "2026-01-31T12:00:00Z",
    "email": "ana@example.com",
    "uri": "https://example.com/a?b=c&d",
    "uuid": "3f9c0000-0000-4000-8000-000000000000",
}


def invent(schema: Any, root: Json, rng: random.Random, depth: int = 0) -> Any:
    """A value that is likely to fit. The caller checks that it does."""
    if not isinstance(schema, dict) or depth > 12:
        return "plain"
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[unquote(key).replace("~1", "/").replace("~0", "~")]
        return invent(target, root, rng, depth + 1)
    for key in ("oneOf", "anyOf", "allOf"):
        if key in schema:
            merged = {name: value for name, value in schema.items() if name != key}
            for part in schema[key] if key == "allOf" else [rng.choice(schema[key])]:
                properties = merged.get("properties", {}) | part.get("properties", {})
                required = merged.get("required", []) + part.get("required", [])
                merged |= part | ({"properties": properties} if properties else {})
                merged["required"] = required
            return invent(merged, root, rng, depth + 1)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    kinds = schema.get("type", "object" if "properties" in schema else "string")
    match rng.choice(kinds) if isinstance(kinds, list) else kinds:
        case "object":
            fields = schema.get("properties", {})
            if not fields and schema.get("additionalProperties", depth > 0):
                fields = {"key": schema.get("additionalProperties")}
            return {
                name: invent(field, root, rng, depth + 1)
                for name, field in fields.items()
                if name in schema.get("required", []) or rng.random() < 0.7 - depth / 10
            }
        case "array":
            count = max(schema.get("minItems", 0), rng.randint(1, 2))
            return [invent(schema.get("items"), root, rng, depth + 1) for _ in range(count)]
        case "integer":
            return schema.get("minimum", 1) + rng.randint(0, 3)
        case "number":
            return schema.get("minimum", 1) + rng.choice((0, 0.5))
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
    # Each of Twilio's ids has such a pattern.
    if id_of := re.match(r"\^\(?([A-Z]{2}).*\{32\}", schema.get("pattern", "")):
        return id_of[1] + "0f" * 16
    if "pattern" in schema:
        return next((it for it in IDS if re.search(schema["pattern"], it)), "plain")
    return FORMATS.get(schema.get("format", ""), rng.choice(TEXTS))


def without_doubtful_nulls(schema: Json, version: str) -> Json:
    """The host takes null wherever a file says `nullable`, as its authors mean. To the letter, that
    word has no effect in 3.1, beside a `oneOf`, or with an `enum` that lacks null.
    """

    def narrowed(part: Json) -> Json:
        if isinstance(part.get("anyOf"), list):
            part["anyOf"] = [it for it in part["anyOf"] if it != {"type": "null"}]
        if isinstance(part.get("enum"), list):
            part["enum"] = [it for it in part["enum"] if it is not None]
        if isinstance(part.get("type"), list) and version.startswith("3.1"):
            part["type"] = [it for it in part["type"] if it != "null"]
        return part

    return dict(json.loads(json.dumps(schema), object_hook=narrowed))


def arguments_for(loaded: Loaded, name: str) -> Json | None:
    schema = without_doubtful_nulls(loaded.schemas[name], loaded.document["openapi"])
    rng, validator = random.Random(name), Draft202012Validator(schema)
    tries = (invent(schema, schema, rng) for _ in range(200))
    return next(filter(validator.is_valid, tries), None)


def holds(read: Any, given: Any) -> bool:
    """Whether `given` is in what openapi-core read, which also has defaults and parsed dates."""
    if isinstance(given, dict) and isinstance(read, dict):
        return all(holds(read.get(key), value) for key, value in given.items())
    if isinstance(given, list) and isinstance(read, list):
        return len(read) == len(given) and all(map(holds, read, given))
    return given in (read, str(read).replace(" ", "T").replace("+00:00", "Z"))


def faults(loaded: Loaded, name: str, arguments: Json) -> list[str]:
    sent, (path, method) = loaded.call(name, arguments), loaded.operations[name]
    # The mock stands for every server, and takes no credentials.
    own = {"servers": [{"url": loaded.mock.url}], "security": []}
    item = loaded.document["paths"][path]
    item = item | own | {method: item[method] | own}
    description = OpenAPI.from_dict(loaded.document | {"paths": {path: item}}, CONFIG)
    request = Request.from_values(
        sent.target, loaded.mock.url, method=sent.method, headers=sent.headers, data=sent.body
    )
    result = description.unmarshal_request(WerkzeugOpenAPIRequest(request))
    # The specification says to ignore a parameter for the `Accept` header.
    errors = [f"{it!r}: {it.__cause__}" for it in result.errors if "'accept'" not in repr(it)]
    fields = result.body if isinstance(result.body, dict) else {}
    read = {
        "body": result.body,
        **fields,
        **{f"body_{key}": value for key, value in fields.items()},
        **result.parameters.header,
        **result.parameters.query,
        **result.parameters.path,
    }
    query = parse_qs(urlsplit(sent.target).query)
    found = errors or [
        f"{key} was {value!r}, and came as {read.get(key)!r}"
        for key, value in arguments.items()
        # Of a parameter that may be a text or a list, openapi-core reads only the first item.
        if not (holds(read.get(key), value) or (key, value) in query.items())
    ]
    return [f"{name}: {fault}\n  {sent}" for fault in found]


# GitHub has deprecated some parameters.
@pytest.mark.filterwarnings("ignore:.* is deprecated")
@pytest.mark.parametrize(
    ("file", "offered"),
    [
        ("api.github.com.json", 1220),
        ("twilio_api_v2010.yaml", 197),
        ("3.1/yaml/readme.yaml", 50),
        ("3.1/yaml/train-travel.yaml", 7),
        ("3.0/yaml/circular-request-bodies.yaml", 4),
    ],
)
def test_requests_fit_the_file(project: Project, file: str, offered: int) -> None:
    with load(project, FILES / file) as loaded:
        left_out = re.findall(r"the operation .* is left out: (.*)", loaded.api.server.output())
        print(f"\n{file}: {len(loaded.schemas)} operations offered, {len(left_out)} left out")
        for why, count in Counter(left_out).most_common():
            print(f"  {count}: {why}")
        assert len(loaded.schemas) == offered
        assert len(loaded.schemas) + len(left_out) == loaded.count

        sample = random.Random(20).sample(sorted(loaded.schemas), min(SAMPLE, offered))
        tries = {name: arguments_for(loaded, name) for name in sample}
        calls = {name: given for name, given in tries.items() if given is not None}
        print(f"  {len(calls)} called. No arguments found for {sorted(tries.keys() - calls)}")
        # Some patterns are beyond `invent`, and one body must hold itself for ever.
        assert len(sample) - len(calls) <= max(1, len(sample) // 20)
        found = [it for name, given in calls.items() for it in faults(loaded, name, given)]
        assert not found, "\n".join(found)


def template(parameter: Json) -> str:
    """The RFC 6570 expression that OpenAPI gives for a parameter's style."""
    style = parameter.get("style", "form" if parameter["in"] == "query" else "simple")
    operator = {"simple": "", "label": ".", "matrix": ";", "form": "?"}[style]
    star = "*" if parameter.get("explode", style == "form") else ""
    return f"{{{operator}{parameter['name']}{star}}}"


COLOURS: Json = {
    "primitive": "dark blue",
    "array": ["blue", "black & white", "a,b"],
    "object": {"description": "x=y", "name": "é"},
}
# RFC 6570 lacks these styles. They follow the specification's table of examples.
OTHER_STYLES = {
    "spaceDelimited": [("array", "blue black & white a,b"), ("object", "description x=y name é")],
    "pipeDelimited": [("array", "blue|black & white|a,b"), ("object", "description|x=y|name|é")],
    "deepObject": [("object[description]", "x=y"), ("object[name]", "é")],
}


@pytest.mark.parametrize("version", ["3.0", "3.1"])
def test_parameters_are_written_in_their_styles(project: Project, version: str) -> None:
    seen = set()
    with load(project, FILES / version / "yaml/parameters-style.yaml") as loaded:
        for name, (path, method) in loaded.operations.items():
            parameters = loaded.document["paths"][path][method].get("parameters")
            if not parameters or parameters[0]["in"] == "cookie":
                continue
            place, style = parameters[0]["in"], parameters[0].get("style")
            seen.add((place, style))
            # A header is not percent-encoded, and takes only ASCII.
            values = COLOURS
            if place == "header":
                values = {
                    "primitive": "a",
                    "array": ["b", "c"],
                    "object": {"description": "d", "name": "e"},
                }
            sent = loaded.call(name, {it["name"]: values[it["name"]] for it in parameters})
            target = urlsplit(sent.target)
            if style in OTHER_STYLES:
                assert parse_qsl(target.query) == OTHER_STYLES[style], name
                continue
            written = {it["name"]: expand(template(it), values) for it in parameters}
            if place == "path":
                assert target.path == path.format(**written), name
            elif place == "header":
                assert {key: sent.headers[key] for key in written} == written, name
            else:
                expected = "&".join(it.removeprefix("?") for it in written.values())
                assert target.query.replace("+", "%20") == expected, name
    assert len(seen) == 11
