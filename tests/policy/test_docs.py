"""docs/settings.md stays true to the code."""

import re
from pathlib import Path

import pytest

from kernel_provisioner.policy import SETTINGS, Policy
from kernel_provisioner.policy.settings import PROFILES

PAGE = (Path(__file__).parents[2] / "docs/settings.md").read_text()


def test_the_reference_lists_each_setting_with_its_defaults():
    table = PAGE.partition("## Reference")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in re.findall(r"^\| `.*", table, re.M)]
    assert [row[0].strip("`") for row in rows] == list(SETTINGS)
    policies = [Policy(profile=profile, **PROFILES[profile]) for profile in ("notebook", "agent")]
    for (name, setting), (_, *defaults, _meaning, project_may) in zip(SETTINGS.items(), rows, strict=True):
        shown = [setting.show(getattr(policy, name, 0)) for policy in policies]
        if name == "memory":
            shown[0] = "half the machine's"
        assert (defaults, bool(project_may)) == (shown, setting.in_project), name


@pytest.mark.parametrize(("owner", "text"), re.findall(r"```toml\n# (\w+)\n(.*?)```", PAGE, re.S))
def test_each_example_loads(machine, owner, text):
    resolved = machine.resolve(**{owner.replace("administrator", "admin"): text})
    assert owner in {origin.layer for origin in resolved.origins.values()}
