"""What of a command's output reaches the terminal."""

import random
import re

import pytest

from kernel_provisioner.cli import escapes
from kernel_provisioner.cli.escapes import EscapeFilter

DRAWING = [
    "é ✓\t\b\a\r\n",
    "\x1b[38;2;1;2;3m",
    "\x1b[4:3m",
    "\x1b[2J\x1b[10;20H",
    "\x1b(0q\x1b(B",
    "\x1b[?25l",
]
TALKING = ["\x1b[6n", "\x1b[c", "\x1b[?1000;1006h", "\x1b[?2004h"]
DANGEROUS = [
    *("\x1b]52;c;ZXZpbA==\a", "\x1b]52;c;?\x1b\\", "\x1b]0;title\a", "\x1b]8;;file:///x\x1b\\"),
    *(
        "\x1b]1337;File=:eA==\a",
        "\x1bP$qm\x1b\\",
        "\x1bPtmux;\x1b\x1b]52;c;eA==\a\x1b\\",
        "\x1b_Gt=f;eA==\x1b\\",
    ),
    *("\x1bktitle\x1b\\", "\x1b[21t", "\x1b[8;1;1t", "\x1b[5i", "\x1b[>q", "\x1b[?2$p", "\x1b[1;1;1;1;1;1*y"),
    *("\x1b[?2l", "\x1b[1;1;1;1;1T", "\x1b%@", "\x1b G", "\x1bZ", "\x05", "\x9b", "\x9d", "\x90"),
]


def shown(text, interactive=True):
    return EscapeFilter(interactive).feed(text.encode()).decode()


@pytest.mark.parametrize("interactive", [True, False])
def test_drawing_passes_queries_only_if_the_command_gets_the_answer_and_nothing_else(interactive):
    assert [shown(each, interactive) for each in DRAWING] == DRAWING
    assert [shown(each, interactive) for each in TALKING] == [each * interactive for each in TALKING]
    assert {shown(f"a{each}b", interactive) for each in DANGEROUS} == {"ab"}
    assert shown("\x1b[?2;25l") == "\x1b[?25l"


def test_a_sequence_that_never_ends_hides_little_and_holds_little():
    assert shown("\x1b]0;title\nnext") == "\nnext"
    assert shown("\x1b]" + "x" * (escapes.MAX_STRING + 3)) == "xxx"
    assert shown("\x1b[" + "1" * (escapes.MAX_SEQUENCE + 3)) == "111"


def test_only_what_is_still_changed_is_undone():
    filter = EscapeFilter(True)
    filter.feed(b"text\x1b[?1049h\x1b[?1049l")
    assert filter.undoing() == b""
    filter.feed(b"\x1b[31m\x1b[?1002h\x1b[?25l")
    assert filter.undoing() == b"\x1b[?25h\x1b[?1002l\x1b[m"


def test_no_mixture_or_split_makes_another_sequence():
    draw = random.Random(11)
    pieces = [each.encode() for each in (*DRAWING, *TALKING, *DANGEROUS)]
    pieces += [b"\x1b", b"\x1b[", b"]", b"[", b"21", b"t", b"\x9d", b"\xc2", b"\0", b"\x18", b"\x7f"] * 3
    harmless = re.compile(r"\x1b(?:\[[\d;:?]*[ !]?[@A-MPSTXZ`a-hlmnp-su]|[78DEHMc=>]|[()][0AB])")
    for _ in range(3000):
        data = b"".join(each[: draw.choice([None, None, 3])] for each in draw.choices(pieces, k=8))
        filter, cut = EscapeFilter(True), draw.randrange(len(data))
        passed = filter.feed(data[:cut]) + filter.feed(data[cut:])
        assert passed == EscapeFilter(True).feed(data)
        assert not re.search(r"[\0-\6\x10-\x1f\x7f-\x9f]", harmless.sub("", passed.decode())), data
