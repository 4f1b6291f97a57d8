"""Attachments and typed answers, against the real server."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import say
from servers import Connect, new_project, serving

from bulkhead import Done, Drop, Text

# The server, too, goes by the first bytes.
FILES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff\xe0",
    "image/gif": b"GIF89a",
    "image/webp": b"RIFF\n\0\0\0WEBPVP8 ",
    "application/pdf": b"%PDF-1.7\n",
}
SCHEMA = {"type": "object", "required": ["total"]}


@pytest.fixture(scope="module")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    project = new_project(tmp_path_factory.mktemp("typed"))
    project.script("", *[say('{"total": 12.5}')] * 3)
    with serving(project) as url:
        yield url


def test_attachments_are_bytes_or_paths(connect: Connect, url: str, tmp_path: Path) -> None:
    misnamed = tmp_path / "receipt.png"
    misnamed.write_bytes(FILES["application/pdf"])
    client = connect(url)
    run = client.run("Read these", attachments=list(FILES.values()))
    kept = {each["mediaType"]: each["bytes"] for each in run.raw["attachments"]}
    assert kept == {media_type: len(data) for media_type, data in FILES.items()}
    for path in misnamed, str(misnamed):
        started = client.get_run(client.start("Read this", attachments=[path]))
        assert started.raw["attachments"] == run.raw["attachments"][-1:]


def test_a_wrong_attachment_is_not_sent(connect: Connect, url: str) -> None:
    with pytest.raises(ValueError, match=r"attachments\[1\] is not a PNG"):
        connect(url).run("Hi", attachments=[FILES["image/gif"], b"plain text"])
    with pytest.raises(TypeError, match="must be a list"):
        connect(url).run("Hi", attachments="receipt.pdf")


def test_an_answer_that_fits_its_schema_is_parsed(connect: Connect, url: str, user: str) -> None:
    client = connect(url)
    assert client.run("Hi").output is None
    for schema in SCHEMA, {}:
        assert client.run("Hi", output_schema=schema).output == {"total": 12.5}
    *_, done = client.stream("Hi", user=user, output_schema=SCHEMA)
    assert isinstance(done, Done)
    assert done.run.output == {"total": 12.5}


def test_a_wrong_answer_is_dropped(connect: Connect, url: str) -> None:
    *items, done = connect(url).stream("Hi", output_schema={"type": "array"})
    assert isinstance(done, Done)
    assert (done.run.stop_reason, done.run.output) == ("invalid_decision", None)
    said = {item.reply for item in items if isinstance(item, Text)}
    assert len(said) == 3
    assert {item.reply for item in items if isinstance(item, Drop)} == said
