"""A CSV cell has no type of its own: `2` is text to a rule that wants text, and else a number."""

import re

from headrace.core.errors import ConfigError

_WHOLE = re.compile(r"[+-]?[0-9]{1,300}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_DRESSED_UP = re.compile(r"[-+(−$€£\s]*[0-9][0-9.,'\u2019\s]*[-)%$€£\s]*")
_SWITCHES = {"true": True, "false": False}


class Cell(str):
    """`decimal_comma` is set in a file whose separator leaves the comma free for numbers."""

    decimal_comma = False

    def readings(self, as_number: bool) -> list[object]:
        return [str(self), _SWITCHES.get(self.lower()), self._number() if as_number else None]

    def _number(self) -> float | None:
        if _WHOLE.fullmatch(self):
            return int(self)
        plain = self.replace(",", ".") if self.decimal_comma else self
        if _DECIMAL.fullmatch(plain) and not (self.decimal_comma and _GROUPED.fullmatch(self)):
            return float(plain)
        if _DRESSED_UP.fullmatch(self):
            raise ConfigError(
                f"a rule compares {str(self)!r:.80} with a number, and it is not clear which number it is. "
                "Export numbers with no thousands separator or unit, or export JSON."
            )
        return None


class CommaCell(Cell):
    decimal_comma = True
