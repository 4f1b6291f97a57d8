"""Images and PDFs, as a request has them."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from ._models import Json

Attachment: TypeAlias = str | os.PathLike[str] | bytes

SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb"%PDF",
}


def encode(attachments: Sequence[Attachment]) -> list[Json] | None:
    # To a type checker, one path is a sequence of paths.
    if isinstance(attachments, str | os.PathLike | bytes):
        raise TypeError("attachments must be a list of paths or bytes")
    return [_encode(index, each) for index, each in enumerate(attachments)] or None


def _encode(index: int, attachment: Attachment) -> Json:
    data = attachment if isinstance(attachment, bytes) else Path(attachment).read_bytes()
    for media_type, signature in SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return {"mediaType": media_type, "data": base64.b64encode(data).decode()}
    raise ValueError(f"attachments[{index}] is not a PNG, JPEG, GIF, WebP or PDF file")
