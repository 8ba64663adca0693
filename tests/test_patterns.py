"""Regular expressions that every supported Python reads alike."""

import re

from tests.kernels import ROOT

_POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")


def test_no_group_has_a_possessive_quantifier():
    """Python before 3.11.5, such as Debian 12's, matches those wrongly. Write ``(?>(?:...)*)`` instead."""
    sources = ROOT.glob("kernel_provisioner/**/*.py")
    assert [path.name for path in sources if _POSSESSIVE_GROUP.search(path.read_text())] == []
