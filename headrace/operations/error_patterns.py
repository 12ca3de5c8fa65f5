"""An error's text without what differs from one message to the next."""

import re

MASK = "*"

# Truncated errors end at different places once their ids are gone, so only the start is compared.
_LONGEST_PATTERN = 300
_LONGEST_READ = 1000
# ASCII, since a sentence in a script without spaces would be one word.
_WORD = re.compile(r"[\w.+-]{1,64}@[\w.-]+|[\w+-]+", re.ASCII)
_EXCEPTION = re.compile(r"[A-Z]\w*(?:Error|Exception)|Http\d{3}")
_ID = re.compile(
    r"""\d | @
    | (?:^|[_-])(?:[a-f]{6,}|[A-F]{6,})$                   # hex that happens to have no digit
    | (?:^|[_-])(?!.*[a-z]{7})(?=(?:.*?[a-z][A-Z]){3})[A-Za-z]{10,}$  # random letters, as in cus_NfRtUfNVbq
    """,
    re.VERBOSE,
)
_MASKS = re.compile(r"\*(?:['\"]?(?:[.:/]|,? |,)['\"]?\*)+")  # a decimal, an address, a time or a list


def pattern_of(error: str) -> str:
    """`error` with each id, number, time and address replaced by a star."""
    masked = _WORD.sub(_mask, " ".join(error[:_LONGEST_READ].split()))
    return _MASKS.sub(MASK, masked)[:_LONGEST_PATTERN]


def _mask(found: re.Match[str]) -> str:
    word = found[0]
    is_id = len(word) > 64 or (_ID.search(word) and not _EXCEPTION.fullmatch(word))
    return MASK if is_id else word
