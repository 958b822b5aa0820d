"""Holds a tool's one argument to the caller's Lark grammar, also inside a JSON string.

The grammar is rewritten, leaf by leaf, into rules of the call's own. llguidance's lexer is greedy,
and every escape in JSON begins with the same backslash, so a lexeme that could go on with one
escape shuts out a neighbour that begins with another. Hence a grammar without recursion becomes
one terminal, and in any other such neighbours are joined.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, NoReturn

from halfbyte.errors import RequestError
from halfbyte.text.lark import Lark, pattern

INPUT = "input"
"""The name of the argument."""

_STRING = r'"(?:\\.|[^"\\\n])*"'
_NAME = r"[A-Za-z_][\w-]*"
_TOKEN = re.compile(
    rf"""(?P<head>^[ \t]*[?!]?(?P<defined>{_NAME})(?:\.-?\d+)?[ \t]*:)
    | (?P<imports>%import[ \t]+common[ \t]*(?P<imported>\.\w+(?:[ \t]*->[ \t]*\w+)?|\([\w, \t]+\)))
    | (?P<ignore>%ignore\b)
    | (?P<skip>[ \t]+|\r?\n|(?://|\#)[^\n]*|->[ \t]*\w+)
    | (?P<range>(?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING}))
    | (?P<string>{_STRING}(?:i\b)?)
    | (?P<regex>/(?:\\.|[^/\\])+/[imsu]*)
    | (?P<repeat>[?*+]|\{{\d*,?\d*\}}|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?)
    | (?P<name>{_NAME})
    | (?P<mark>[()\[\]|])
    | (?P<other>.)""",
    re.VERBOSE | re.MULTILINE | re.ASCII,
)
_ATOM = re.compile(
    r"""\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])? | \{[\d, ]+\}
    | \[\^?\]?(?:\\.|\[(?:\\.|[^\]\\\[])*\]|[^\]\\])*+\]
    | \\[pPxuU]\{[^}]*\} | \\x.. | \\u.... | \\U........ | \\[pP]. | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPED = '"\\' + "".join(map(chr, range(32)))  # what a JSON string cannot hold as it is
_PLAIN = r'[^"\\\x00-\x1f]'
_FLOAT = r"([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[a-fA-F0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}
_IGNORED = "%IGNORE"  # the name under which `%ignore` defines a terminal


class _Symbol(NamedTuple):
    kind: str  # "regex", "name", "repeat" or "mark"
    text: str


class Input(NamedTuple):
    """The name in a grammar that stands for a tool's input."""

    name: str
    is_terminal: bool


def regex_as_lark(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"start: /{regex_to_lark(regex or '()', '')}/"


def add_input(lark: Lark, tool: str, source: str, *, in_json: bool) -> Input:
    """Adds the rules of a tool's grammar, for text that is written as it is or `in_json`."""
    from pydantic_core import SchemaError

    try:
        return _Rewriter(lark, _definitions(source), in_json).add()
    except (ValueError, SchemaError) as error:
        reason = str(error).strip().rpartition("\n")[2][:200]
        raise RequestError(
            f"The grammar of the tool {tool!r} cannot be enforced: {reason}. Correct or "
            "simplify it."
        ) from None


class _Rewriter:
    def __init__(self, lark: Lark, definitions: dict[str, list[_Symbol]], in_json: bool) -> None:
        self._lark, self._definitions, self._in_json = lark, definitions, in_json
        uses = {
            name: {symbol.text for symbol in body if symbol.kind == "name"}
            for name, body in definitions.items()
        }
        if missing := {"start"}.union(*uses.values()).difference(definitions):
            raise ValueError(f"it does not define {min(missing)!r}")
        try:
            TopologicalSorter(uses).prepare()
            self._is_regular = True
        except CycleError:
            self._is_regular = False
        self._names = {
            name: lark.new_name("INPUT" if self._is_regular or name.isupper() else "input")
            for name in definitions
        }
        self._open_ended = {
            _Symbol("name", name)
            for name, body in definitions.items()
            if name.isupper() and any(map(self._has_escapes, body))
        }
        self._gap = f"{self._names[_IGNORED]}* " if _IGNORED in definitions else ""

    def add(self) -> Input:
        for name, body in self._definitions.items():
            words = map(self._word, body) if name.isupper() else self._words_of_rule(body)
            self._lark.define(self._names[name], " ".join(words))
        return Input(self._names["start"], self._is_regular)

    def _words_of_rule(self, body: list[_Symbol]) -> Iterator[str]:
        """Yields a rule's words, in which each run of leaves from an open-ended one is a lexeme."""
        run: list[str] = []
        for symbol, after in zip(body, [*body[1:], None], strict=True):
            is_leaf = symbol.kind == "regex" or (symbol.kind == "name" and symbol.text.isupper())
            is_open = symbol in self._open_ended or self._has_escapes(symbol)
            word = self._word(symbol)
            if is_leaf and self._gap:
                word = self._lark.rule(self._gap + word, "INPUT")
            if run and (is_leaf or symbol.kind == "repeat"):
                run.append(word)
            elif is_open and after and after.kind != "mark":
                run = [word]
            else:
                yield from [self._lark.rule(" ".join(run), "INPUT")] if run else ()
                yield word
                run = []
        yield from [self._lark.rule(" ".join(run), "INPUT")] if run else ()

    def _has_escapes(self, symbol: _Symbol) -> bool:
        """Says whether a symbol is a regex with a class of which some members are escaped."""
        return self._in_json and symbol.kind == "regex" and _PLAIN in _inside_json(symbol.text)

    def _word(self, symbol: _Symbol) -> str:
        if symbol.kind == "regex":
            return f"/{_inside_json(symbol.text) if self._in_json else symbol.text}/"
        return self._names[symbol.text] if symbol.kind == "name" else symbol.text


def _definitions(source: str) -> dict[str, list[_Symbol]]:
    """Returns the body of each rule and terminal, with every string and range as a regex."""
    definitions: dict[str, list[_Symbol]] = {}
    body: list[_Symbol] | None = None
    for token in _TOKEN.finditer(source):
        match token.lastgroup:
            case "skip":
                pass
            case "head" if token["defined"] not in definitions:
                body = definitions[token["defined"]] = []
            case "ignore":
                body = definitions.setdefault(_IGNORED, [])
                body += [_Symbol("mark", "|")] * bool(body)
            case "imports":
                for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", token["imported"]):
                    regex = _COMMON.get(name) or _refuse(token)
                    definitions[alias or name] = [_Symbol("regex", regex)]
                body = None
            case _:
                (_refuse(token) if body is None else body).append(_symbol(token))
    return definitions


def _symbol(token: re.Match[str]) -> _Symbol:
    text = token[0]
    match token.lastgroup:
        case "range":
            return _Symbol("regex", f"[{_spelled(token['low'])}-{_spelled(token['high'])}]")
        case "string":
            regex = _spelled(text.removesuffix("i"))
            return _Symbol("regex", f"(?i:{regex})" if text.endswith("i") else regex or "()")
        case "regex":
            regex, _, flags = text[1:].rpartition("/")
            return _Symbol("regex", f"(?{flags}:{regex})" if flags else regex)
        case "repeat" | "name" | "mark" as kind:
            return _Symbol(kind, text)
    return _refuse(token)


def _refuse(token: re.Match[str]) -> NoReturn:
    rest = token.string[token.start() :].partition("\n")[0]
    raise ValueError(f"{rest.strip()[:40]!r} is not the Lark that a tool's grammar may use")


def _spelled(string: str) -> str:
    """Returns the regex for a string in Lark's quotes."""
    as_json = re.sub(r"\\(.)", lambda found: r"\u00" if found[1] == "x" else found[0], string)
    return pattern(json.loads(as_json, strict=False))


def _inside_json(regex: str) -> str:
    """Returns a regex for the same texts as a JSON string spells them."""
    dot_all, atoms = [False], []
    for atom in _ATOM.finditer(regex):
        text, on, off = atom[0], atom["on"] or "", atom["off"] or ""
        if "x" in on:
            raise ValueError("a regex has the flag x")
        if text[0] == "(":
            dot_all += dot_all[-1:] * (not text.endswith(")"))
            dot_all[-1] = ("s" in on or dot_all[-1]) and "s" not in off
        elif text == ")":
            dot_all = dot_all[:-1] or dot_all
        elif text == ".":
            text = _atom_inside_json(r"[\s\S]" if dot_all[-1] else r"[^\n]")
        elif text[0] in "[\\" or text in _ESCAPED:
            text = _atom_inside_json(text)
        atoms.append(text)
    return "".join(atoms)


@lru_cache(256)
def _atom_inside_json(atom: str) -> str:
    """Does that for one character or class. pydantic's regexes have llguidance's syntax."""
    from pydantic_core import SchemaValidator, core_schema

    if atom in (r"\b", r"\B", r"\A", r"\z"):
        return atom
    in_ascii = SchemaValidator(core_schema.str_schema(pattern=rf"\A[{atom}&&\x00-\x7f]\z"))
    escapes = [json.dumps(one)[2:-1] for one in _ESCAPED if in_ascii.isinstance_python(one)]
    if not escapes:
        return atom
    short = [escape for escape in escapes if len(escape) == 1]  # a class can do without \u0001
    escaped = rf"(?-i:\\(?:{'|'.join(map(pattern, short or escapes))}))"
    is_class = atom[0] == "[" or atom[1:2] in tuple("sSDWpP")
    return f"(?:[{atom}&&{_PLAIN}]|{escaped})" if is_class else escaped
