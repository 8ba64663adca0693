"""A refusal says which setting can lift it, so that no caller has to read its reason."""

import os
import re

import pytest

from kernel_provisioner.gates.files.guards.base import HIDDEN, PROTECTED, Refusal

from .gate import plant, refused


@pytest.mark.parametrize(
    "refusal, setting",
    [
        (Refusal(".env", HIDDEN), "hide"),
        (Refusal(".vscode", PROTECTED), "protect"),
        (Refusal("mounts", PROTECTED), None),
        (Refusal("project_mode", PROTECTED), None),
        (Refusal("links", f"would turn 'it {HIDDEN}' into a link"), None),
    ],
)
def test_the_setting_that_can_lift_a_refusal(refusal, setting):
    assert refusal.setting == setting


@pytest.mark.parametrize(
    "old, new, setting, lifted",
    [
        ("plain", ".env", "hide", ".env"),
        ("plain", ".envrc", "protect", ".envrc"),
        ("keys", "moved", "hide", "keys/.env"),
        ("mine.ipynb", "moved", "protect", "mine.ipynb"),
    ],
)
def test_a_refused_move_names_the_setting_that_can_lift_it(new_gate, project, old, new, setting, lifted):
    plant(project, {"plain": "", "keys/.env": "", "mine.ipynb": ""})
    gate = new_gate().mount().claim(protect=["*.ipynb"])
    refused(os.rename, gate.inside / old, gate.inside / new)
    assert re.search(rf'To lift that, put `{setting} = \[.*"!/{re.escape(lifted)}"\]` in ', gate.notes()[-1])
