"""Decides which of a command's bytes reach the user's terminal. No I/O.

Text passes, and so do the sequences on a list: those that draw. A sequence is sent whole or not at all, so no
other can begin. That leaves out every control string (the clipboard, titles, links, files, images, and all
their queries), window operations, printing, and changes of the encoding.

Sequences that make the terminal send something pass only while the command gets its input. They are the mouse
and focus reports, and three queries whose answers hold no text that the command could choose.
"""

import codecs
import re

MAX_SEQUENCE = 256  # Characters of a control sequence. The rest of a longer one is shown as text.
MAX_STRING = 1 << 20  # Characters of a control string, likewise. A line's end also ends one.

_TEXT = re.compile(r"[\a\b\t\n\v\f\r\x0e\x0f -~\xa0-\U0010ffff]+")
_SEQUENCE = re.compile(rf"\x1b(?:\[[ -?]{{0,{MAX_SEQUENCE}}}([@-~])?|[ -/]{{0,4}}([0-~])?)")
_STRINGS = tuple(f"\x1b{each}" for each in "]PX^_k")
_STRING_END = re.compile(r"[\a\n\x18\x1a\x1b\x9c]")
_DRAWS = re.compile(
    r"\x1b(?:[78DEHMc=>]|[()][0AB]"
    r"|\[(?:\d{0,4}[@A-GI-MPSTXZ`abdeg]|\d{0,4}(?:;\d{0,4})?[Hfr]|[\d;:]*m|[su]|4[hl]|!p|\d? q))"
)
_QUERIES = ("\x1b[5n", "\x1b[6n", "\x1b[c", "\x1b[0c")  # Its status, the cursor's place, and its model.
_MODES = re.compile(r"\x1b\[\?([\d;]+)([hl])")
_DRAWING_MODES = {"6", "7", "12", "25", "47", "1047", "1048", "1049", "2026"}
_INPUT_MODES = {"1", "1000", "1002", "1003", "1004", "1006", "2004"}
_USUALLY_ON = {"7", "25"}
# For each other lasting state: the sequences that change it, and the one that puts it back.
_STATES = {
    re.compile(r"\x1b\[.*m"): "\x1b[m",
    re.compile(r"\x1b\[.*r"): "\x1b7\x1b[r\x1b8",
    re.compile(r"\x1b\[4[hl]"): "\x1b[4l",
    re.compile(r"\x1b\[.* q"): "\x1b[0 q",
    re.compile(r"\x1b[=>]"): "\x1b>",
    re.compile(r"\x1b\(."): "\x1b(B",
    re.compile(r"\x1b\)."): "\x0f",
}


class EscapeFilter:
    def __init__(self, interactive: bool) -> None:
        self.asked = False  # Whether the terminal may have something to say that was meant for the command.
        self.wanted_clipboard = False
        self._interactive = interactive
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._string_left = 0
        self._undo: dict[str, str] = {}

    def feed(self, data: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        passed, at = [], 0
        while at < len(text):
            if self._string_left:
                at = self._skip_string(text, at)
            elif found := _TEXT.match(text, at):
                passed.append(found[0])
                at = found.end()
            elif found := _SEQUENCE.match(text, at):
                if not found.lastindex and found.end() == len(text):
                    self._unfinished = found[0]
                elif found[0] in _STRINGS:
                    self._string_left = MAX_STRING
                    self.wanted_clipboard |= text.startswith("\x1b]52;", at)
                else:
                    passed.append(self._checked(found[0]))
                at = found.end()
            else:
                at += 1
        return "".join(passed).encode()

    def _skip_string(self, text: str, at: int) -> int:
        stop = min(len(text), at + self._string_left)
        if not (end := _STRING_END.search(text, at, stop)):
            self._string_left -= stop - at
            return stop
        self._string_left = 0
        return end.end() if end[0] == "\a" else end.start()

    def _checked(self, sequence: str) -> str:
        if _DRAWS.fullmatch(sequence):
            if undo := next((undo for state, undo in _STATES.items() if state.fullmatch(sequence)), None):
                self._undo[undo] = undo
            return sequence
        if self._interactive and sequence in _QUERIES:
            self.asked = True
            return sequence
        if not (found := _MODES.fullmatch(sequence)):
            return ""
        allowed = _DRAWING_MODES | _INPUT_MODES if self._interactive else _DRAWING_MODES
        modes = [mode for mode in found[1].split(";") if mode in allowed]
        for mode in modes:
            usual = "h" if mode in _USUALLY_ON else "l"
            self._undo[mode] = "" if found[2] == usual else f"\x1b[?{mode}{usual}"
            self.asked |= mode.startswith("100")
        return f"\x1b[?{';'.join(modes)}{found[2]}" if modes else ""

    def undoing(self) -> bytes:
        """What takes the terminal back to its usual state. The modes go first, since one swaps the screen."""
        return "".join(self._undo[key] for key in sorted(self._undo, reverse=True)).encode()
