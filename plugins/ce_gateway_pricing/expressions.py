"""JMESPath expressions, and what each needs to have read."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from jmespath.visitor import Options, TreeInterpreter

from ce_gateway.settings import suggestion

#: Of the parsed expression: a dict with a `type`, `children` and perhaps a `value`.
Node = Any

MAX_LENGTH = 2000
NAMES = ("request", "response", "upload", "reported")
OF_AN_UPLOAD = ("bytes", "audio_seconds")
#: Nodes that evaluate their first child, and then the others on its result.
_CHAINS = frozenset(
    {
        "subexpression",
        "index_expression",
        "projection",
        "value_projection",
        "filter_projection",
        "flatten",
        "pipe",
    }
)
_TAKE_NULL = ("not_null", "type")


class ExpressionFailed(Exception):
    """An expression has no good value. The message quotes nothing of a buyer's."""


class _Functions(functions.Functions):
    """JMESPath's functions, and `characters`."""

    @functions.signature({"types": []})
    def _func_characters(self, text: object) -> int:
        if type(text) is str:
            return len(text)
        if type(text) is list and all(type(each) is str for each in text):
            return sum(map(len, text))
        raise ExpressionFailed(
            f"characters() takes a string or a list of them, and got {kind_of(text)}"
        )


_FUNCTIONS = _Functions()
_evaluate = TreeInterpreter(Options(custom_functions=_FUNCTIONS)).visit


class _Operand(NamedTuple):
    """A value from the request that must be there, and the literals that it is compared with."""

    node: Node
    literals: list[object]


class Expression:
    """A compiled expression, which may use only the `allowed` names. Raises ValueError."""

    def __init__(self, text: str, allowed: Collection[str] = NAMES) -> None:
        self.text = text.strip()
        if len(text) > MAX_LENGTH:
            raise ValueError(f"may have {MAX_LENGTH} characters at most")
        try:
            self._tree: Node = jmespath.compile(self.text).parsed
        except (JMESPathError, RecursionError) as error:
            cause = str(error).partition("\n")[0].removesuffix(", for expression:").rstrip(":")
            raise ValueError(f"is not valid JMESPath ({cause})") from None
        #: For each name that it uses, the keys of it that it reads. None among them is all.
        self.keys: dict[str, set[str | None]] = {}
        self._operands: list[_Operand] = []
        self._note_uses(self._tree)
        #: Every key that it names, at any depth.
        self.fields = set(_keys_in(self._tree, is_outermost=True))
        self._check(allowed)

    def uses(self, name: str, key: str | None = None) -> bool:
        keys = self.keys.get(name, ())
        return bool(keys) and (key is None or key in keys or None in keys)

    def of(self, values: Mapping[str, object]) -> Any:
        """Raises `ExpressionFailed`."""
        return _value_of(self._tree, values)

    def holds(self, values: Mapping[str, object]) -> bool:
        """By JMESPath's own rule, in which zero is true."""
        result = self.of(values)
        return not (result is None or result is False or result in ("", [], {}))

    def is_doubtful(self, values: Mapping[str, object]) -> bool:
        """Whether it rests on a field that the app may fill in, convert or read loosely."""
        for node, literals in self._operands:
            if (value := _value_of(node, values)) is None or _is_near(value, literals):
                return True
        return False

    def _note_uses(self, node: Node) -> None:
        """`node` is evaluated on the names themselves."""
        kind, children = node["type"], node["children"]
        if kind in ("current", "identity"):
            raise ValueError(f"must begin with a name: {', '.join(NAMES)}")
        if kind == "field":
            self.keys.setdefault(node["value"], set()).add(None)
        elif kind == "subexpression" and children[0]["type"] == "field":
            self.keys.setdefault(children[0]["value"], set()).add(_first_key(children[1]))
        elif kind in _CHAINS:
            self._note_uses(children[0])
        elif kind != "expref":
            self._operands += _operands_of(node)
            for child in children:
                self._note_uses(child)

    def _check(self, allowed: Collection[str]) -> None:
        for name in self.keys:
            if name not in allowed:
                hint = suggestion(name, allowed) if name not in NAMES else ""
                raise ValueError(f'names "{name}", but can use only {", ".join(allowed)}{hint}')
        for key in self.keys.get("upload", ()):
            if key not in OF_AN_UPLOAD:
                raise ValueError("can use only upload.bytes and upload.audio_seconds of an upload")
        for node in _nodes(self._tree):
            if node["type"] == "function_expression":
                _check_call(node["value"], len(node["children"]))


def _value_of(node: Node, values: Mapping[str, object]) -> Any:
    try:
        return _evaluate(node, values)
    except JMESPathTypeError as error:
        got = kind_of(error.current_value)
        raise ExpressionFailed(f"{error.function_name}() cannot take {got}") from None
    except (TypeError, ValueError, ArithmeticError, RecursionError):
        raise ExpressionFailed("it met a value of the wrong type") from None


def kind_of(value: object) -> str:
    words = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
    return "nothing" if value is None else words.get(type(value), "a number")


def _check_call(name: str, count: int) -> None:
    known: dict[str, Any] = _FUNCTIONS.FUNCTION_TABLE
    if name not in known:
        raise ValueError(f"there is no function {name}(){suggestion(name, known)}")
    taken = known[name]["signature"]
    if count < len(taken) or (count > len(taken) and not taken[-1].get("variadic")):
        raise ValueError(f"{name}() takes {len(taken)} argument{'s' * (len(taken) > 1)}")


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in node["children"]:
        if isinstance(child, dict):  # A slice's children are numbers.
            yield from _nodes(child)


def _keys_in(node: Node, is_outermost: bool) -> Iterator[str]:
    """Without the names, such as `request`, that an outermost field is."""
    if node["type"] == "field" and not is_outermost:
        yield node["value"]
    for place, child in enumerate(node["children"]):
        if isinstance(child, dict):
            is_inner = node["type"] == "expref" or (place > 0 and node["type"] in _CHAINS)
            yield from _keys_in(child, is_outermost and not is_inner)


def _first_key(node: Node) -> str | None:
    while node["type"] in _CHAINS:
        node = node["children"][0]
    return str(node["value"]) if node["type"] == "field" else None


def _operands_of(node: Node) -> Iterator[_Operand]:
    literals = [child["value"] for child in node["children"] if child["type"] == "literal"]
    if node["type"] == "function_expression" and node["value"] not in _TAKE_NULL:
        # As in contains(`["hd", "high"]`, request.quality).
        is_choice = node["value"] == "contains" and literals and isinstance(literals[0], list)
        literals = literals[0] if is_choice else []
    elif node["type"] != "comparator" or None in literals:
        return
    for child in node["children"]:
        is_value = child["type"] not in ("literal", "expref")
        if is_value and any(each.get("value") == "request" for each in _nodes(child)):
            yield _Operand(child, literals)


def _is_near(value: object, literals: list[object]) -> bool:
    """Whether it is none of them, but has another type, or differs only in its case or spaces."""
    if not literals or kind_of(value) not in map(kind_of, literals):
        return bool(literals)
    if not isinstance(value, str) or value in literals:
        return False
    return value.strip().casefold() in (str(each).casefold() for each in literals)
