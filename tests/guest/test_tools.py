"""Libraries and commands that are fitted to the sandbox, with the home of the contract's tests."""

import json
import shutil
import sys
from pathlib import Path

import matplotlib
import pytest
from fontTools.ttLib import TTFont

from tests.contract import test_tools as contract
from tests.contract.test_tools import shell
from tests.environments import make_wheel
from tests.gates.files.gate import plant

pytestmark = pytest.mark.slow

home, kernel = contract.home, contract.kernel

FONT = "Sandbox Test"


@pytest.fixture(scope="module", autouse=True)
def font(home):
    font = TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/cmr10.ttf"))
    for record in font["name"].names:
        if record.nameID in (1, 4):
            record.string = FONT
    font.save(home / ".fonts/test.ttf")


def test_matplotlib_has_the_users_settings_styles_and_fonts(kernel, home):
    code = (
        "import matplotlib.pyplot as plt, matplotlib.font_manager as fonts; plt.style.use('mine');"
        f"print(plt.rcParams['lines.linewidth'], plt.rcParams['font.size'], fonts.findfont('{FONT}'))"
    )
    expected = f"7.0 31.0 {home}/.fonts/test.ttf"
    assert kernel.run(code).stdout.strip() == shell(kernel, f'python -c "{code}"') == expected


def test_preloaded_matplotlib_finds_a_font_that_no_snapshot_holds(start, home, tmp_path):
    shutil.copytree(home / ".fonts", tmp_path / "data/fonts", symlinks=True)
    code = f"import matplotlib.font_manager as fonts; '{FONT}' in fonts.get_font_names()"
    assert start(environ={"XDG_DATA_HOME": str(tmp_path / "data")}).value(code)
    assert not start().value(code)


def test_papermill_runs_the_sandboxed_kernel_in_this_same_sandbox(kernel):
    cell = {"cell_type": "code", "source": "print(open('/tmp/note').read())", "metadata": {}, "outputs": []}
    named = {"name": "sandboxed-python", "display_name": "", "language": "python"}
    notebook = {"cells": [cell | {"execution_count": None}], "nbformat": 4, "nbformat_minor": 4}
    plant(kernel.project, {"in.ipynb": json.dumps(notebook | {"metadata": {"kernelspec": named}})})
    shell(kernel, "printf here > /tmp/note; papermill in.ipynb out.ipynb")
    (cell,) = json.loads((kernel.project / "out.ipynb").read_text())["cells"]
    assert cell["outputs"][0]["text"] == ["here\n"]


def test_a_script_of_the_environment_polls_and_sees_what_the_sandbox_installed(kernel):
    wheel = make_wheel(kernel.project, "added", "1", {"added.py": ""})
    shell(kernel, f"pip install -q --no-index {wheel.name}")
    code = "import added; from watchdog.observers import Observer; print(Observer.__name__)"
    assert shell(kernel, f"{sys.executable} -c '{code}'") == "PollingObserver"
