"""Where a command or a log gives a credential: by its name, in a URL, or by its own shape."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Credential(NamedTuple):
    name: str
    value: str
    before: str = ""
    """The text that leads up to the credential, if that is not its name."""


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_SERVICES = """api access secret private licen[cs]e account auth encryption signing master client
    subscription service storage session app ssh deploy wandb hf hub openai comet kaggle aws s3"""
_LOGINS = "db database redis mysql pg smtp proxy user admin ftp mail docker registry auth ssh mq"
# These names are in lower case, with one space between their words.
_SECRET = re.compile(
    r"password|passwd|passphrase|secrets?\b|credentials?\b|\bcreds$|authorization$|\bauth$"
    r"|\bcookie$|\bbearer$|\bjwt$| pat$|webhook( url)?$|connection string$|token( \d+)?$"
    rf"|\b{_any_of(_SERVICES)} ?(keys?|token)\b|^pass$|\b{_any_of(_LOGINS)} ?(pass|pwd?)$"
)
_VOCABULARY = """eos bos pad padding unk sep cls mask masked eot eod eoc start end stop special
    blank image img video audio vision per max min num n first last next new placeholder initializer
    prefix suffix middle think reg class instance concept trigger modifier delimiter separator
    answer response prompt sentinel ignore split newline space multi by"""
_ABOUT_ONE = "file files path dir folder name type env var len length count size mode stdin"
_COLUMNS = "text label input output target metric sort json data cache config public"
_NO_SECRET = re.compile(
    rf"\b{_any_of(_VOCABULARY)} ?token( \d+)?$|\b{_any_of(_COLUMNS)} key$"
    rf"|^no | {_any_of(_ABOUT_ONE)}$"
)
_PERHAPS_SECRET = re.compile(r"\b(token|keys?|sig|signature|sas|pwd|pass|auth)\b")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{14})(?![/.])[\w+/=%.~-]{16,}")
# A switch, a variable of the shell, a token of a vocabulary, or what is masked already.
_NO_VALUE = re.compile(
    r"""(?i:true|false|none|null)|[\s'",*\])}]*|['"]*\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+)(?:['"].*)?"""
    r"|\$[{(].*|`.*|<.*>|\[[A-Z]{3,5}\]"
)

_PAIR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,100})(?:\\?["']\]?)?
    (?P<sign>[ \t]*[=:](?!=)[ \t]*|["'],\s*(?=["'])|[ \t]+(?!-))
    (?=(?P<quote>\\?["'])(?P<quoted>[^\n]{0,4096}?)(?<!\\)(?P=quote)
      |(?P<bare>[^\s"'\\,;&|)}\]]{1,4096}))""",
    re.VERBOSE,
)
_URL = re.compile(
    r"\b([a-z][a-z0-9+]{1,20})://([^\s/:@\"']*)(?::(?!\d+/)([^\s\"',]{1,2000}))?@", re.I
)
_SCHEMES = "Bearer|Basic|Token|Digest|Negotiate"
_SHAPES = {
    "AUTHORIZATION": rf"(?i)(authorization[\"']?\s*[:=]\s*[\"']?(?:{_SCHEMES}) +)([^\s\"'\\]+)",
    "PASSWORD": r"(\b(?:sshpass|login)\b[^;&|\n]{0,200}? -p ?[\"']?|\bmysql\b[^;&|\n]{0,200}? -p"
    r"|\bcurl\b[^;&|\n]{0,400}? (?:-u ?|--user[ =])[\"']?[^\s:]+:)([^\s\"';&|]+)",
    "TOKEN": r"(\bBearer +|\bwandb login +(?:--\S+ +)*|\b(?=(?:hf|gh[pousr])_[A-Za-z0-9]{30}"
    r"|github_pat_|glpat-|xox[abp]-|sk-[\w-]{32}|A[KS]IA[A-Z0-9]{16}))([\w.=+/-]{16,})",
}


def is_secret(name: str, value: str) -> bool:
    """Whether an option, a variable or a key of this name holds a secret."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", name)).lower()
    if _NO_VALUE.fullmatch(value) or _NO_SECRET.search(words):
        return False
    if name == "--key" or (name.isupper() and name.endswith("_KEY")):
        return True
    return bool(
        _SECRET.search(words) or (_PERHAPS_SECRET.search(words) and _RANDOM.fullmatch(value))
    )


def in_command(command: str | Sequence[object]) -> Iterator[Credential]:
    """The credentials in a shell's line or its words, and in any line that one of those holds."""
    words = _split(command) if isinstance(command, str) else list(map(str, command))
    yield from in_text(command if isinstance(command, str) else shlex.join(words))
    for word, following in zip(words, [*words[1:], ""]):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and not following.startswith("-"):
            value = following
        is_named = re.fullmatch(r"[\w.+~@/-]+", name) is not None
        if is_named and is_secret(name, value):
            yield Credential(name, value)
        yield from in_text(word, is_command=True)
        inner = value if equals and is_named else word
        if inner != command and re.search(r"[\s=]", inner):
            yield from in_command(inner)


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return ["-" if set(word) <= set("();<>|&") and word else word for word in lexer]
    except ValueError:
        return line.split()


def in_text(text: str, is_command: bool = False) -> Iterator[Credential]:
    """The credentials in a text.

    Outside a command, a bare word after a name is more often prose or source than a secret.
    """
    for pair in _PAIR.finditer(text):
        name, sign, value = pair["name"], pair["sign"], pair["quoted"] or pair["bare"] or ""
        is_option = name.startswith("--")
        if not ("=" in sign or ":" in sign or is_option) or re.match(f"(?i)({_SCHEMES})\\b", value):
            continue
        is_variable = name.isupper() and sign == "="
        is_given = is_command or is_variable or pair["quoted"] or (is_option and sign == "=")
        is_odd = len(value) >= 8 and re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
        if (is_given or is_odd) and not value.startswith(("-", "{")) and is_secret(name, value):
            yield Credential(name, value)
    yield from in_urls(text)
    for name, shape in _SHAPES.items():
        for before, value in re.findall(shape, text):
            if not _NO_VALUE.fullmatch(value):
                yield Credential(name, value, before)


def in_urls(text: str) -> Iterator[Credential]:
    for scheme, user, password in _URL.findall(text):
        if not _NO_VALUE.fullmatch(password):
            yield Credential("PASSWORD", password, f"://{user}:")
        is_alone = "http" in scheme.lower() and not password and not _NO_VALUE.fullmatch(user)
        if is_alone or _RANDOM.fullmatch(user):
            yield Credential("TOKEN", user, f"{scheme}://")
