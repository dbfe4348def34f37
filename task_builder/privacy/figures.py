"""Rounding for privacy figures, which may be overstated but never understated."""

import decimal


def round_up(value: float, digits: int) -> float:
    """The least number with this many significant digits that is at least `value`."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(float(value))))


def at_most(value: float) -> str:
    """`value` for a sentence, rounded up: 0.2165, 66.22, 10,852 or 5.001e+17."""
    if 1000 <= value < 1e9:
        return f"{-int(-value // 1):,}"
    return f"{round_up(value, 4):g}"


def exactly(value: float) -> str:
    """A number that the user wrote, with all its digits."""
    return repr(float(value)).removesuffix(".0")
