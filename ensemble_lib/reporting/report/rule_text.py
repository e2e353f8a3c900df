"""Translation of a rule's SQL into English, for the report."""

import re
from itertools import accumulate

_IDENTIFIER = r"`(?:[^`]|``)*`"
_TRANSLATIONS = {
    "AND": "and",
    "OR": "or",
    "IN": "is one of",
    "NOT IN": "is none of",
    "IS NULL": "is missing",
    "IS NOT NULL": "is present",
    # No line breaks around these.
    " <= ": "\u00a0≤\u00a0",
    " <> ": "\u00a0≠\u00a0",
    " > ": "\u00a0>\u00a0",
    " < ": "\u00a0<\u00a0",
    " >= ": "\u00a0≥\u00a0",
    " = ": "\u00a0=\u00a0",
}
_KEYWORD = rf"\b(?:{'|'.join(filter(str.isupper, _TRANSLATIONS))})\b| (?:<[=>]?|>=?|=) "
_POSITION = rf"COALESCE\(array_position\(({_IDENTIFIER}), ('[^']*'|[-\w.]+)\), 0\)"
_NORMALISED = (
    rf"(?:\(',' \|\| )?(?:replace\(|lower\()*({_IDENTIFIER})"
    r"(?:\)|, '.', ',?'\))*(?: \|\| ','\))?"
)
_TAG_TESTS = (
    (rf"{_POSITION} > 0", r"\1 has \2"),
    (rf"\({_POSITION} = 0 AND {_IDENTIFIER} IS NOT NULL\)", r"\1 lacks \2"),
    (rf"{_NORMALISED} LIKE '%,?([^']*?),?%'", r"\1 has '\2'"),
    (rf"{_NORMALISED} NOT LIKE '%,?([^']*?),?%'", r"\1 lacks '\2'"),
)
_TOKEN = re.compile(
    rf"{_IDENTIFIER}|'[^']*'| OR {_IDENTIFIER} IS NULL(?=\))|{_KEYWORD}|\w+|.", re.S
)
Fragment = tuple[str, bool]
"""A piece of text, and whether it is a column name."""


def translate_rule(rule: str) -> list[list[Fragment]]:
    """Return each top-level OR term of the SQL `rule` as fragments of English text."""
    for pattern, replacement in _TAG_TESTS:
        rule = re.sub(pattern, replacement, rule)
    terms: list[list[Fragment]] = [[]]
    depth = 0
    for token in _TOKEN.findall(rule):
        depth += (token == "(") - (token == ")")
        if token == "OR" and not depth:
            terms.append([])
        elif token.startswith("`"):
            terms[-1].append((token[1:-1].replace("``", "`"), True))
        elif token.startswith(" OR "):
            terms[-1].append((" or missing", False))
        else:
            terms[-1].append((_TRANSLATIONS.get(token, token), False))
    return [_strip_term(fragments) for fragments in terms]


def _strip_term(fragments: list[Fragment]) -> list[Fragment]:
    """Remove outer spaces, and parentheses that enclose the whole term."""
    start = 1 if fragments[0][0] == " " else 0
    stop = -1 if fragments[-1][0] == " " else None
    fragments = fragments[start:stop]
    steps = ((fragment == ("(", False)) - (fragment == (")", False)) for fragment in fragments)
    depths = list(accumulate(steps))
    return fragments[1:-1] if len(depths) > 1 and all(depths[:-1]) else fragments
