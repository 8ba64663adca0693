"""Make text that a guest chose safe to print, and to open in a spreadsheet."""

import re
import unicodedata

_NOT_PLAIN = re.compile(r"[^ -~]")
# Controls; formats such as bidirectional overrides and zero-width characters; surrogates; private use;
# unassigned; line and paragraph separators.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"})
# Letters and marks by category, which draw nothing: fillers, variation selectors, the blank Braille cell.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0d\uffa0\U000e0100-\U000e01ef]"
)


def inert(text: str, *, keep: str = "") -> str:
    r"""Spell out, as ``\x1b`` or ``\u202e``, each character that a terminal would obey or hide.

    The result is one line, unless ``keep`` lets characters such as ``"\n\t"`` through.
    """

    def spell(match: re.Match[str]) -> str:
        char = match[0]
        if char in keep or not (unicodedata.category(char) in _UNSAFE or _INVISIBLE.match(char)):
            return char
        if "\udc80" <= char <= "\udcff":  # A byte of a file name that is not UTF-8.
            return f"\\x{ord(char) - 0xDC00:02x}"
        return char.encode("unicode_escape").decode()

    return _NOT_PLAIN.sub(spell, text)


# A spreadsheet set to another locale also starts a cell after a semicolon, whatever the quotes say.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def spreadsheet_cell(text: str) -> str:
    """One inert line, with an apostrophe before anything that a spreadsheet would take as a formula."""
    return _FORMULA.sub(r"\1'", inert(text))
