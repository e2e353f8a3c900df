"""Redaction of passwords and tokens from run.json, the report and the log."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

REDACTED = "***"
MIN_SECRET_LENGTH = 4
"""Replacing a shorter value wherever it occurs would corrupt unrelated text."""

_SECRET_WORDS = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|credential|signature|authorization|oauth|cookie"
    r"|(?:access|account|api|app|private|encryption|shared)[._-]?key"
)
_SHORT_SECRET_WORDS = r"(?:sig|sas|key|pass|auth)(?![a-z])"
_SECRET_NAME = re.compile(rf"{_SECRET_WORDS}|(?<![a-z]){_SHORT_SECRET_WORDS}", re.IGNORECASE)
_EMBEDDED_SECRET = re.compile(
    rf"(?:{_SECRET_WORDS})[\w.-]*[\"']?\s*[=:]\s*[\"']?(?:(?:Bearer|Basic)\s+)?([^\s&;,'\"]+)",
    re.IGNORECASE,
)
_NON_SECRET_OPTIONS = re.compile(
    r"sep|delimiter|quote|escape|comment|header|encoding|multiLine|mode|locale|lineSep"
    r"|(null|nan|empty)Value|(date|timestamp)Format|timeZone|(infer|merge)Schema|compression"
    r"|pathGlobFilter|recursiveFileLookup|modified(Before|After)|(version|timestamp)AsOf|dbtable",
    re.IGNORECASE,
)
_POSTGRES_SCHEME = r"\bpostgres(?:ql)?(?:\+\w+)?://"
POSTGRES_PASSWORDS = [
    re.compile(rf"({_POSTGRES_SCHEME}[^/\s:]*:)(?!\*{{3}}@)((?:(?!\?\w+=).)+)(?=@)", re.IGNORECASE),
    re.compile(rf"({_POSTGRES_SCHEME}\S*?[?&]password=)(?!\*{{3}})([^&\n]+)", re.IGNORECASE),
]
"""Each matches a prefix, and a PostgreSQL URL's password, which may hold unescaped characters."""
_CREDENTIAL_PATTERNS = POSTGRES_PASSWORDS + [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # scheme://user:password@host, where an unescaped password may hold a slash or an @
        r"(:/{1,2}[^/\s:@]*:(?!\d+/))(\S+)(?=@)",
        # A user without a password in a web URL is a token; in Azure's schemes it is a container.
        r"(\b(?:https?|s?ftp)://)([^/\s:@]+)(?=@)",
        r"(\bjdbc:oracle:\w+:[^/\s@]+/)(\S+)(?=@)",
        # After a slash, name=value is a partition directory.
        rf"((?<![\w./-])[\w.-]{{0,80}}?(?:{_SECRET_WORDS}|(?<![a-z_]){_SHORT_SECRET_WORDS})[\w.-]{{0,80}}=)"
        rf"(\{{[^}}]*\}}|'[^']*'|\"[^\"]*\"|[^\s&;'\"]+)",
    )
]


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask `secrets`, and the credentials in URIs and `name=value` pairs, in `text`."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for pattern in _CREDENTIAL_PATTERNS:
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` with credentials masked.

    Any reader option may hold a secret, so all but the known non-secret ones are masked.
    """
    redacted: dict[str, Any] = {
        name: redact_text(value) if isinstance(value, str) else value
        for name, value in settings.items()
    }
    if options := settings.get("read_option"):
        redacted["read_option"] = {
            name: redact_text(value) if _NON_SECRET_OPTIONS.fullmatch(name) else REDACTED
            for name, value in options.items()
        }
    return redacted


def collect_secrets(settings: Mapping[str, Any]) -> set[str]:
    """Return the secret values in `settings`, which a library's error may quote without a key."""
    secrets: set[str] = set()
    for name, value in settings.items():
        if isinstance(value, Mapping):
            secrets |= collect_secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            secrets.add(value)
        elif isinstance(value, str):
            secrets.update(
                match[2] for pattern in _CREDENTIAL_PATTERNS for match in pattern.finditer(value)
            )
            secrets.update(_EMBEDDED_SECRET.findall(value))
    return {
        s for s in secrets if len(s) >= MIN_SECRET_LENGTH and s.lower() not in ("true", "false")
    }
