"""Tells schemathesis the API's rules that no JSON Schema can state. Every other finding counts."""

import itertools
import os
import re
from typing import Any

import schemathesis
from schemathesis.core.failures import AcceptedNegativeData, Failure
from schemathesis.openapi.checks import RejectedPositiveData

# A request that fits the description may get 400 with one of these, and with no other message.
FAIR_REFUSALS = (
    # Dates and ages have many spellings.
    r"is neither an age",
    # These depend on the store or on the manifest.
    r"`before` names no",
    r"which is not a tool",
    r"has no hold \d+",
    r"the edit is not allowed",
    r"so it is no secret",
    # A schema can't speak of a list's last item.
    r"the last of `messages` must be the user's",
    # Nor of how often a text has its own start in it.
    r"repeats itself too much to be a token",
    # Nor of what is in a file, or whether an object is itself a schema.
    r"`attachments\[\d+\]` in the body is not valid: it is",
    r"has a part that can't be taken",
    r"the output schema is not valid",
    # To JSON Schema, 1.0 is an integer. The server takes only 1.
    r"floating point `[\d.e+]+(\.0|e\+?\d+)`",
)
KEYS = itertools.count()


@schemathesis.hook
def before_call(
    context: schemathesis.HookContext, case: "schemathesis.Case[Any]", kwargs: dict[str, Any]
) -> None:
    # Most requests of its coverage phase have this key, so all but the first would only be retries.
    if case.headers.get("Idempotency-Key") == "0":
        case.headers["Idempotency-Key"] = f"key-{next(KEYS)}"


@schemathesis.hook
def filter_failure(
    context: schemathesis.HookContext,
    failure: Failure,
    case: "schemathesis.Case[Any]",
    response: schemathesis.Response,
) -> bool:
    if isinstance(failure, RejectedPositiveData) and response.status_code == 400:
        return not re.search("|".join(FAIR_REFUSALS), response.text)
    if isinstance(failure, AcceptedNegativeData) and os.environ["CALLER"] == "user":
        # The token's own replace these, so they are not looked at.
        return not re.search(r"\b(tenant|user)\b", failure.message)
    return True
