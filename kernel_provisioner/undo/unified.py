"""A unified diff of text that a guest chose, in bounded time and size."""

import difflib
from bisect import bisect_left
from collections import Counter

MAX_LINES = 2000
MAX_LINE = 1000  # characters
# difflib takes cubic time on crafted input, so it has a budget. Each stretch costs its old length times its
# new length. A stretch that does not fit the budget is shown as replaced whole.
_MAX_MATCHED = 200 * 200
_CONTEXT = 3


def lines_of(text: str) -> list[str]:
    *lines, rest = text.split("\n")
    return [line + "\n" for line in lines] + [rest] * bool(rest)


def unified(old: list[str], new: list[str], whole: bool = False) -> str:
    """Return the hunks between two lists of lines with their endings. Unless ``whole``, long ones are cut."""
    lines = []
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        lines.append(f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@\n")
        for tag, i1, i2, j1, j2 in group:
            sides = [(" ", old[i1:i2])] if tag == "equal" else [("-", old[i1:i2]), ("+", new[j1:j2])]
            for sign, side in sides:
                for line in side:
                    body = line.removesuffix("\n")
                    if whole or len(body) <= MAX_LINE:
                        lines.append(f"{sign}{body}\n")
                    else:
                        lines.append(f"{sign}{body[:MAX_LINE]} ({len(body) - MAX_LINE:,} more characters)\n")
                    if body == line:
                        lines.append("\\ No newline at end of file\n")
    if len(lines) > MAX_LINES and not whole:
        lines[MAX_LINES - 1 :] = [f"({len(lines) - MAX_LINES + 1:,} more lines)\n"]
    return "".join(lines)


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


class _Matcher(difflib.SequenceMatcher):  # type: ignore[type-arg]
    """Matches in bounded time: cheap anchors first, and difflib only on small stretches between them."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, [], [])
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        blocks: list[difflib.Match] = []
        budget = _MAX_MATCHED

        def add(i: int, j: int, size: int) -> None:
            if blocks and (blocks[-1].a + blocks[-1].size, blocks[-1].b + blocks[-1].size) == (i, j):
                blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
            elif size:
                blocks.append(difflib.Match(i, j, size))

        i = j = 0
        for anchor_i, anchor_j in [*_anchors(old, new), (len(old), len(new))]:
            while i < anchor_i and j < anchor_j and old[i] == new[j]:
                add(i, j, 1)
                i, j = i + 1, j + 1
            end_i, end_j = anchor_i, anchor_j
            while end_i > i and end_j > j and old[end_i - 1] == new[end_j - 1]:
                end_i, end_j = end_i - 1, end_j - 1
            if 0 < (work := (end_i - i) * (end_j - j)) <= budget:
                budget -= work
                for a, b, size in difflib.SequenceMatcher(
                    None, old[i:end_i], new[j:end_j]
                ).get_matching_blocks():
                    add(i + a, j + b, size)
            add(end_i, end_j, anchor_i - end_i + (anchor_i < len(old)))
            i, j = anchor_i + 1, anchor_j + 1
        return [*blocks, difflib.Match(len(old), len(new), 0)]


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Find the longest common subsequence of the lines that occur once on each side (patience sorting)."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    tails: list[tuple[int, int]] = []
    previous: dict[tuple[int, int], tuple[int, int] | None] = {}
    for i, line in enumerate(old):
        if line in places:
            pile = bisect_left(tails, places[line], key=lambda tail: tail[1])
            previous[i, places[line]] = tails[pile - 1] if pile else None
            tails[pile : pile + 1] = [(i, places[line])]
    run = []
    anchor = tails[-1] if tails else None
    while anchor:
        run.append(anchor)
        anchor = previous[anchor]
    return run[::-1]
