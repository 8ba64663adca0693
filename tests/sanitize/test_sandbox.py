"""The filter in a real sandbox's channels gate."""

import json
import os
from pathlib import Path

import nbformat

from kernel_provisioner import audit
from kernel_provisioner.audit.notebook import KEY, stamp
from kernel_provisioner.sanitize.cell_text import CELL_TEXT
from tests.kernels import PATIENCE, command, eventually


def test_what_is_withheld_leaves_one_note_and_a_record(kernel):
    result = kernel.run(
        """from IPython.display import HTML
for _ in range(3): display(HTML("<b onclick='marker()'>a</b>"))"""
    )
    assert [each["data"]["text/html"] for each in result.of("display_data")] == ["<b>a</b>"] * 3
    assert result.stderr.count('outputs = "interactive"') == 1
    assert [record["withheld"] for record in eventually(lambda: kernel.records("output"))] == ["script"]


def test_a_cell_cannot_rewrite_itself(kernel):
    result = kernel.run("get_ipython().set_next_input('marker', replace=True)")
    assert result.reply["payload"] == []
    (offer,) = result.of("display_data")
    assert json.loads(offer["data"][CELL_TEXT]) == {"text": "marker", "replace": True}


def test_interactive_output_comes_in_a_frame(start):
    result = start(outputs="interactive").run("from IPython.display import Javascript; Javascript('1')")
    (output,) = result.of("execute_result")
    assert set(output["data"]) == {"text/html", "text/plain"}
    assert '<iframe sandbox="allow-scripts"' in output["data"]["text/html"]
    assert result.stderr == ""


def test_a_cell_cannot_turn_the_filter_off(kernel):
    code = "import os; os.environ['JUPYTER_SANDBOX_OUTPUTS'] = 'unfiltered'"
    result = kernel.run(f"{code}; display({{'application/javascript': 'marker()'}}, raw=True)")
    assert "marker" not in repr(result.of("display_data"))


def test_unfiltered_output_passes_and_is_shown_as_weaker(start, tmp_path):
    kernel = start(outputs="unfiltered")
    code = """import comm
comm.create_comm("other", {"a": 1}, buffers=[b"a"])
display({"application/javascript": "marker()"}, raw=True)
get_ipython().set_next_input("next")"""
    result = kernel.run(code)
    assert [each["data"] for each in result.of("comm_open", "display_data")] == [
        {"a": 1},
        {"application/javascript": "marker()"},
    ]
    assert result.reply["payload"][0]["text"] == "next"
    assert any("unfiltered" in each for each in kernel.records("sandbox")[0]["weaker"])
    assert "unfiltered (weaker)" in command("ps").stdout
    assert "unfiltered (weaker)" in kernel.reply(kernel.client.kernel_info())["banner"]
    log = audit.log_path(Path(os.environ["JUPYTER_SANDBOX_HOME"]), kernel.id)
    kernel.stop()
    cells, path = [nbformat.v4.new_code_cell(code)], tmp_path / "ran.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={KEY: stamp(log, PATIENCE)}), path)
    assert "with unfiltered outputs (weaker)" in command("audit", "verify", path).stdout
