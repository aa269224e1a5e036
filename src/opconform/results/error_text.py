"""An exception's text without what varies from case to case, so that two failures can be told to be the same."""

from __future__ import annotations

import re

from opconform.cases.vocabulary import DTYPE_SPELLINGS
from opconform.declaration.registry import OPERATORS

#: A status code is kept, since it may be all that tells one error from another.
_NUMBER = re.compile(
    r"(?P<code>(?:code|status|errno|error)(?: is)?[ :=]*-?\d+)"
    r"|\b0x[0-9a-f]+\b|(?<!\w)-?\d+(?:[.x]\d+)*(?:e[-+]?\d+)?\b",
    re.IGNORECASE,
)
_NUMBERS = re.compile(r"#(?:, ?#)*,?(?=[\])])")
#: The rest of a long text is a trace or a log.
CAUSE_WORDS = 60
_WORD = re.compile(r"(?:code|status|errno|error)(?: is)?[ :=]*-?\d+|/\S+|\w+", re.IGNORECASE)
_VARYING = re.compile(r"/.*|true|false|none|\w*\d\w*")
#: What torch_npu and CUDA say around every error, whatever its cause.
_BOILERPLATE = re.compile(
    r"The Inner error is reported as above\.( The process exits for this inner error, and)?"
    r"|\b\w+(\(\))?:\S+:\d+ (NPU|OPS) function error:"
    r"|\[?PID: ?\d+\]?( \d{4}-[\d:.-]+)?"
    r"|^(Since the operator is called asynchronously|Note: ASCEND_LAUNCH_BLOCKING|\[ERROR\] .*\(PID:"
    r"|CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE|Search for `cuda).*",
    re.MULTILINE,
)
#: CANN's own reason follows a code such as EZ1001, several lines down.
_CANN_REASON = re.compile(r"\bE[A-Z\d]\d{4}\b")


def telling_lines(message: str) -> list[str]:
    """An exception's lines without the boilerplate. The first has its type, and any reason of CANN's comes next."""
    first, *rest = [" ".join(line.split()) for line in _BOILERPLATE.sub("", message).split("\n")]
    rest = [line for line in rest if line.strip(".")]
    return [first, *sorted(rest, key=lambda line: not _CANN_REASON.search(line))]


def gist(message: str) -> str:
    """On one line, with `#` for each number or list of numbers. It holds no `*`, which patterns use."""
    text = " ".join(message.replace("*", "#").split())
    return _NUMBERS.sub("#", _NUMBER.sub(lambda match: match["code"] or "#", text))


def cause(message: str) -> str:
    """The gist's words, without those that one fault changes with the operator, the dtype or the machine."""
    words = _WORD.findall(gist("\n".join(telling_lines(message))).lower())
    kept = [word for word in words if not (word in OPERATORS or word in DTYPE_SPELLINGS or _VARYING.fullmatch(word))]
    return " ".join(kept[:CAUSE_WORDS])


def telling_pattern(message: str, length: int) -> str:
    """What `is_like` takes for errors of this cause, in about `length` characters at most."""
    text = gist(message)
    if len(text) <= length:
        return text
    if coded := _CANN_REASON.search(message):
        words = _BOILERPLATE.split(message[coded.end() :].partition("\n")[0])[-1]
        return f"{text.partition(':')[0]}: * {coded[0]}*{gist(words)[:length]} *"
    return text[:length].rsplit(" ", 1)[0] + " *"


def is_like(pattern: str, message: str) -> bool:
    """`pattern` is an error's whole text, in which `*` stands for anything."""
    text, (first, *rest) = gist(message), map(gist, pattern.split("*"))
    if not rest or not text.startswith(first):
        return text == first
    position = len(first)
    for piece in rest[:-1]:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text[position:].endswith(rest[-1])
