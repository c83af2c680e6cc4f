"""Tells which variables and arguments hold secrets. The reports use it too.

A run folder keeps a fingerprint of each such value, so that a later `explain` can recognise it in
a shell that lacks the variable.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence

FINGERPRINTS = "secrets"  # the ending of their files, which have one on each line
MIN_LENGTH = 4  # anything shorter is part of ordinary text
MIN_UNGUESSABLE = 20  # a shorter password could be found from its fingerprint by trying

# These are matched against a name's words, in lower case and joined by underscores.
_CERTAIN = (
    r"passw(?:or)?d|passphrase|secret(?![a-z])|credentials?|amz_signature|goog_signature|^sig$"
    r"|(?:api|access|account|private|licen[cs]e|secret|signing|encryption|subscription|wandb)_?key"
    r"(?![a-z])|(?:hf|hub|api|auth|access|bearer|refresh|session|security|github)_?token(?![a-z])"
    r"|(?:db|database|sql|pg|redis|mongo|smtp|ftp|ssh|proxy|admin)_?(?:pass|pwd|pw)$"
)
_LIKELY = r"(?:^|_)(?:token|pass|pwd|pw|auth|authorization|pat|cookie|webhook(?:_url)?)$|^key$"
_POSSIBLE = r"(?:^|_)(?:token|key|signature)(?:_|$)"
_HARMLESS = (
    r"_(?:file|path|dir|name|env|var|len|length|size|dim|type|prompt|timeout|provider|source|url|uri)$"
    r"(?<!webhook_url)|^(?:old)?pwd$|(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|special"
    r"|image|placeholder|initializer|forward|backward|public|cache|sample)_(?:token|pass|key)$"
)
# A placeholder, a reference to the real value, or a switch.
_NO_VALUE = r"<.*>|\[.*\]|\{.*|\$\{?[A-Za-z_].*|%s|\W*|(?i:none|null|true|false|yes|no|on|off|[01])"
_PATH = r"(?:~|\.{0,2})/.*\.\w{1,5}|[\w./-]+\.(?:json|ya?ml|toml|txt|pem|env)"
_RANDOM = r"(?=[a-zA-Z]{0,40}\d)(?=\d{0,40}[a-zA-Z])[a-zA-Z\d]{16}|(?:[\da-f]{4}-){4}[\da-f]{12}"
_URL_PASSWORD = r"://[^/\s:@]*:([^/\s]+)@"


def is_secret(name: str, value: str, in_text: bool = False) -> bool:
    """`in_text`: in a message or a source line, most things called a token or a key are none."""
    words = "_".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    is_certain, is_likely = re.search(_CERTAIN, words), re.search(_LIKELY, words)
    if not (is_certain or is_likely or re.search(_POSSIBLE, words)) or re.search(_HARMLESS, words):
        return False
    if re.fullmatch(_NO_VALUE, value) or re.fullmatch(_PATH, value):
        return False
    if is_certain or re.search(_RANDOM, value):
        return True
    is_word = re.fullmatch(r"[a-z_. -]*|[\d.,e-]*", value)
    if name.isupper() and not in_text:  # a variable
        is_key = words.endswith("_key") and (not is_word or (value.isalpha() and len(value) >= 12))
        return bool(is_likely or is_key) and len(value) >= (8 if is_word else 6)
    if not is_likely or len(value) < 6:
        return False
    if in_text:
        is_mixed = re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z]{2})[\w+/=!@#$%^*-]{8,}", value)
        return bool(is_mixed) and words != "key" and not re.fullmatch(r"[a-z]+_[a-z_]+\d", value)
    return not is_word or len(value) >= 12


def secrets_in(environment: Mapping[str, str], arguments: Sequence[str]) -> set[str]:
    """Their secret values, each in all the forms in which a message may quote it."""
    # An argument may be a whole command line, as after `bash -c`.
    pieces = (re.findall(r"(?:'[^']*'|\"[^\"]*\"|[^\s;])+", each) for each in arguments)
    words = [word.replace("'", "").replace('"', "") for word in itertools.chain(*pieces)]
    pairs = [*environment.items(), *_options(arguments), *_options(words)]
    found = {
        value for name, value in pairs if is_secret(name, value) and not _is_existing_path(value)
    }
    found.update(re.findall(_URL_PASSWORD, " ".join([*environment.values(), *arguments])))
    forms = {form for value in found for form in _forms(value.strip())}
    return {form for form in forms if len(form) >= MIN_LENGTH and not re.fullmatch(_NO_VALUE, form)}


def _options(arguments: Sequence[str]) -> Iterable[tuple[str, str]]:
    """`--name value`, `--name=value`, `NAME=value` and Hydra's `+a.name=value`."""
    for argument, following in itertools.pairwise([*arguments, "--"]):
        if assigned := re.fullmatch(r"(?s)(?![A-Z_]+=\S* )([\w.+@/-]+)=(.*)", argument):
            yield assigned[1], assigned[2]
        elif re.fullmatch(r"--?[\w.-]+", argument) and not following.startswith("--"):
            yield argument, following


def _is_existing_path(value: str) -> bool:
    return os.sep in value and os.path.exists(value)


def _forms(value: str) -> list[str]:
    from urllib.parse import quote, unquote

    lines = [line.strip() for line in value.splitlines() if len(line) >= MIN_UNGUESSABLE]
    escaped = [repr(value)[1:-1], json.dumps(value)[1:-1]]
    return [value, *lines, *escaped, quote(value, safe="", errors="replace"), unquote(value)]


def fingerprint(value: str) -> str:
    import hashlib

    digest = hashlib.blake2s(value.encode(errors="replace"), digest_size=8, person=b"medic")
    return f"{len(value)}:{digest.hexdigest()}"


def is_safe_to_fingerprint(value: str, recorded: str) -> bool:
    """A password that can be guessed is, only if the record gives it away already."""
    return len(value) >= MIN_UNGUESSABLE or value in recorded or json.dumps(value)[1:-1] in recorded
