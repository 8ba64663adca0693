"""System programs whose settings lie in /etc give the same answers in a sandbox as outside."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fc-match monospace", "Mono"),
        ("/usr/bin/convert -list policy", "/etc/ImageMagick"),
        ("/usr/bin/convert -size 90x30 label:Hi -format '%wx%h %#' info:", "90x30"),
        ("echo 'select 6 * 7' | isql -b -k 'Driver=SQLite3;Database=:memory:'", "42"),
    ],
)
def test_a_program_answers_as_it_does_outside(kernel, command, expected):
    environ = {"PATH": os.defpath, "HOME": os.environ["HOME"]}
    outside = subprocess.check_output(command, shell=True, env=environ, text=True)
    assert expected in outside
    assert (
        kernel.value(f"import subprocess; subprocess.check_output({command!r}, shell=True, text=True)")
        == outside
    )
