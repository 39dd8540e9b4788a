"""What a schema asks of a number, as a terminal. Bounds hold both as decimals and once a reader has made floats."""

import json
import math
from fractions import Fraction
from typing import NamedTuple

from jaxserve.text.grammar.lark import UnenforceableError

_PLACES = 40
_SCALE = 10**_PLACES
_EXACT = 10**15  # A float holds every integer below it.
_LARGEST_DIVISOR = 100_000  # without its decimal point: llguidance's work grows in proportion
MOST_DIGITS = 400
_INTEGER = f"(0|[1-9][0-9]{{0,{MOST_DIGITS}}})"
_DECIMAL = rf"(0|[1-9][0-9]{{0,14}})\.[0-9]{{1,{_PLACES}}}"
_NOT_WHOLE = r"/[0-9]{1,8}\..*/ & ~/.*\.(0*|(0{7}|9{7}).*)/"  # even as a float
_SCIENTIFIC = rf"[1-9](\.[0-9]{{1,{_PLACES}}})?[eE][+-]?([0-2]?[0-9]{{1,2}}|30[0-7])"
_LONG_DECIMAL = rf"[1-9][0-9]{{15,200}}\.[0-9]{{1,{_PLACES}}}"


def exact(number: float) -> Fraction:
    """The decimal that was written, not the float nearest to it."""
    return Fraction(number) if number == int(number) else Fraction(repr(number))


class Bound(NamedTuple):
    """From below. One from above is that of the negated number."""

    value: Fraction
    is_exclusive: bool

    def admits(self, number: Fraction) -> bool:
        return number > self.value if self.is_exclusive else number >= self.value

    def first_multiple(self, step: Fraction) -> int:
        return math.floor(self.value / step) + 1 if self.is_exclusive else math.ceil(self.value / step)

    def first_decimal(self) -> int:
        """In units of the last place. A decimal too near an exclusive bound would be read as the bound."""
        value = self.value
        if self.is_exclusive and abs(value) < _EXACT:
            value = exact(math.nextafter(float(value), math.inf))
        return math.ceil(value * _SCALE)


class Numbers(NamedTuple):
    integers: bool
    fractions: bool
    low: Bound | None
    high: Bound | None
    step: Fraction | None

    def has(self, number: float) -> bool:
        value = exact(number)
        is_inside = (not self.low or self.low.admits(value)) and (not self.high or self.high.admits(-value))
        return is_inside and not (self.step and value % self.step)

    @property
    def size(self) -> float:
        if not (self.low and self.high):
            return math.inf
        if step := self._whole_step:
            return max(1 - self.high.first_multiple(step) - self.low.first_multiple(step), 0)
        if self.low.value == -self.high.value:
            is_allowed = self.integers or self.low.value.denominator > 1
            return is_allowed and not (self.low.is_exclusive or self.high.is_exclusive)
        return math.inf if self.low.value < -self.high.value else 0

    def terminal(self) -> str:
        """Without regard to `step`."""
        low, high, one = self.low, self.high, Fraction(1)
        options = []
        if self.integers:
            ends = low and low.first_multiple(one) * _SCALE, high and -high.first_multiple(one) * _SCALE
            options += _between(f"/{_INTEGER}/", *ends)
        if self.fractions:
            form = f"/{_DECIMAL}/" if self.integers else f"/{_DECIMAL}/ & {_NOT_WHOLE}"
            options += _between(form, low and low.first_decimal(), high and -high.first_decimal())
        if self.fractions and self.integers:  # These forms need no bound on their side of zero.
            for sign, near, far in (("", low, high), ("-", high, low)):
                if far is None and (near is None or near.value <= 0):
                    options.append(f"/{sign}({_SCIENTIFIC}|{_LONG_DECIMAL})/")
        if not options:
            raise UnenforceableError(f"a range of numbers that needs more than {_PLACES} decimal places")
        return " | ".join(options)

    def multiples(self) -> str:
        """A rule's body. Only llguidance's own schemas have a divisibility test, and they count in floats."""
        step = self._whole_step
        assert step is not None
        if not self.integers:
            raise UnenforceableError("multipleOf for numbers that must not be integers")
        most = math.floor(Fraction(_EXACT - 1, 10 ** _places(step)) / step)
        first = max(self.low.first_multiple(step), -most) if self.low else -most
        last = min(-self.high.first_multiple(step), most) if self.high else most
        if first > last or step * 10 ** _places(step) > _LARGEST_DIVISOR:
            raise UnenforceableError("a multipleOf, or a range for it, with too many digits")
        schema = {
            "type": "number" if self.fractions else "integer",
            "minimum": float(first * step),
            "maximum": float(last * step),
            "multipleOf": float(step),
            "x-guidance": {"whitespace_flexible": False},
        }
        return f"%json {json.dumps(schema)}"

    @property
    def _whole_step(self) -> Fraction | None:
        return self.step if self.fractions else Fraction(self.step.numerator if self.step else 1)


def common_multiple(steps: list[float]) -> Fraction | None:
    exacts = list(map(exact, steps))
    numerator, denominator = math.lcm(*(s.numerator for s in exacts)), math.gcd(*(s.denominator for s in exacts))
    return Fraction(numerator, denominator) if steps else None


def _places(step: Fraction) -> int:
    return next(places for places in range(400) if 10**places % step.denominator == 0)


def _between(form: str, low: int | None, high: int | None) -> list[str]:
    """`form` has no sign, and the inclusive ends count in units of the last place."""
    options = []
    negative = max(-(high or 0), 1), None if low is None else -low
    for sign, (least, most) in (("", (max(low or 0, 0), high)), ('"-" ', negative)):
        if most is None or least <= most:
            conditions = [
                form,
                *([_above(least - 1)] if least else []),
                *([] if most is None else [f"~{_above(most)}"]),
            ]
            options.append(f"{sign}({' & '.join(conditions)})")
    return options


def _above(scaled: int) -> str:
    """Numerals that are longer than this one, or that first differ from it in a greater digit."""
    whole, fraction = str(scaled // _SCALE), str(scaled % _SCALE).zfill(_PLACES).rstrip("0")
    options = [rf"[0-9]{{{len(whole) + 1}}}.*", rf"{whole}\.{fraction}0*[1-9].*"]
    for at, digit in enumerate(map(int, whole)):
        options += [f"{whole[:at]}[{digit + 1}-9][0-9]{{{len(whole) - at - 1}}}.*"] * (digit < 9)
    for at, digit in enumerate(map(int, fraction)):
        options += [rf"{whole}\.{fraction[:at]}[{digit + 1}-9].*"] * (digit < 9)
    return f"/{'|'.join(options)}/"
