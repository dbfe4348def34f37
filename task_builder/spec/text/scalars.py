"""Turns a value as written into a field's type, and refuses to guess where it could mean two things."""

import decimal
import math
import re

from google.protobuf.descriptor import EnumDescriptor, FieldDescriptor

from task_builder.spec.text.syntax import Scalar
from task_builder.support.diagnostics import choice_help

_DECIMAL = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,9})?)f?", re.ASCII)
_NOT_FINITE = re.compile(r"([-+]?(?:inf|infinity|nan))f?")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-f]{1,16}")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_LONGEST_NUMBER = 400
# Ways of writing a number that a spec does not take: the pattern, what is wrong with it, and the way out.
_MISWRITTEN = (
    (
        r"[-+]?\d[\d.]*,\d.*",
        "has either a decimal comma or a thousands separator",
        "write a decimal point and no separators, as in 0.5 or 1000; in a list, put a space after each comma",
    ),
    (r"[-+]?\d+([\s_'’.]\d{3})+", "has thousands separators", "write the digits alone, as in 3000000"),
    (r"[\d.]+%", "is a percentage", "write a fraction of 1, as in 0.3 for 30%"),
    (r"[\d.e]+[/*^].*", "is a calculation", "write its result, as in 1e-6"),
)


class ScalarError(Exception):
    def __init__(self, reason: str, help: str) -> None:
        super().__init__(reason)
        self.reason = reason  # Completes "VALUE, which ...".
        self.help = help


def convert(scalar: Scalar, field: FieldDescriptor) -> str | float:
    if field.type == field.TYPE_STRING:
        if not scalar.is_string:
            raise ScalarError("is not in quotes", "put double quotes round it")
        return scalar.text
    # Word processors turn a hyphen into a minus sign or a dash.
    text = re.sub("[−–‑]", "-", scalar.text.strip().lower())
    if field.enum_type:
        return _enum(text, field.enum_type)
    if field.type == field.TYPE_BOOL:
        if text not in _BOOLEANS:
            raise ScalarError("is neither true nor false", "write true or false")
        return _BOOLEANS[text]
    if field.type == field.TYPE_DOUBLE:
        return _double(text)
    return _integer(text, bits=32 if field.type == field.TYPE_INT32 else 64)


def enum_names(enum: EnumDescriptor) -> list[str]:
    return [value.name for value in enum.values if value.number]


def _enum(text: str, enum: EnumDescriptor) -> int:
    for value in enum.values:
        if text.replace("-", "_") in (value.name.lower(), str(value.number)):
            return value.number
    raise ScalarError("is not one of its values", choice_help(text, enum_names(enum)))


def _double(text: str) -> float:
    if special := _NOT_FINITE.fullmatch(text):
        return float(special[1])  # The range check refuses it, and says what the field takes.
    exact = _number(text)
    value = float(exact)
    if math.isinf(value) or (exact and not value):
        size = "large" if value else "small"
        raise ScalarError(f"is too {size} to store", "check the exponent")
    return value


def _integer(text: str, bits: int) -> int:
    exact = decimal.Decimal(int(text, 16)) if _HEXADECIMAL.fullmatch(text) else _number(text)
    if not -(2 ** (bits - 1)) <= exact < 2 ** (bits - 1):
        raise ScalarError(f"does not fit in {bits} bits", "use a smaller number")
    if re.fullmatch(r"[-+]?0\d+", text) and abs(exact) > 7:
        raise ScalarError("starts with 0, so protobuf would read it as octal", "remove the leading zeros")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", text):
        raise ScalarError("has a point that could be a thousands separator", "write the digits alone")
    if exact != exact.to_integral_value():
        raise ScalarError("is not a whole number", "round it")
    return int(exact)


def _number(text: str) -> decimal.Decimal:
    if len(text) <= _LONGEST_NUMBER:
        if number := _DECIMAL.fullmatch(text):
            return decimal.Decimal(number[1])
        for pattern, reason, help in _MISWRITTEN:
            if re.fullmatch(pattern, text):
                raise ScalarError(reason, help)
    raise ScalarError("is not a number", "write one such as 100, 0.5 or 1e-6")
