"""The sandboxed kernel works with papermill, nbconvert, the console and the protocol's test suite."""

import subprocess
import sys
from pathlib import Path

import jupyter_kernel_test
import nbformat
import pexpect
import pytest

from tests.kernels import PATIENCE, ROOT

BIN = Path(sys.executable).parent


def run(project, *argv):
    return subprocess.run([BIN / argv[0], *argv[1:]], cwd=project, capture_output=True, text=True)


def write_notebook(path, *cells):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells]), path)


def outputs(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]


def test_papermill_runs_the_example(sandbox_home, project):
    result = run(project, "papermill", ROOT / "examples/tour.ipynb", "out.ipynb", "-k", "sandboxed-python")
    assert result.returncode == 0, result.stderr
    assert any("image/png" in each.get("data", {}) for each in outputs(project / "out.ipynb"))
    assert (project / "results/summary.csv").exists()


def test_papermill_fails_promptly_and_names_the_limit(sandbox_home, project):
    (project / "jupyter-sandbox.toml").write_text('memory = "400MiB"')
    write_notebook(project / "in.ipynb", "hoard = [bytearray(b'x') * 2**24 for _ in range(64)]", "1")
    result = run(project, "papermill", "in.ipynb", "out.ipynb", "-k", "sandboxed-python", "-l", "python")
    assert result.returncode == 1
    (error,) = [each for each in outputs(project / "out.ipynb") if each.output_type == "error"]
    assert error.ename == "SandboxOutOfMemory" and "400MiB" in error.evalue


def test_nbconvert_works_in_the_notebooks_folder(sandbox_home, project):
    (project / "sub").mkdir()
    write_notebook(project / "sub/in.ipynb", "import os; print(os.getcwd(), os.uname().nodename)")
    options = ("--execute", "--inplace", "--ExecutePreprocessor.kernel_name=sandboxed-python")
    result = run(project, "jupyter-nbconvert", *options, "sub/in.ipynb")
    assert result.returncode == 0, result.stderr
    assert outputs(project / "sub/in.ipynb")[0].text == f"{project / 'sub'} sandbox\n"


def test_the_console_takes_traitlets(sandbox_home, project):
    arguments = ["--kernel=sandboxed-python", "--simple-prompt", "--SandboxProvisioner.cell_timeout=3"]
    with pexpect.spawn(str(BIN / "jupyter-console"), arguments, cwd=project, timeout=PATIENCE) as console:
        console.expect("isolated by gVisor")
        console.expect(r"In \[1\]")
        console.sendline("import time; time.sleep(600)")
        console.expect("CellTimeout")
        console.sendline("exit")
        console.expect(pexpect.EOF)


def test_a_request_with_the_id_of_a_running_one_leaves_both_their_answers(start, project):
    kernel = start()
    cell = kernel.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n6 * 7")
    twin = kernel.client.session.msg("kernel_info_request")
    twin["header"]["msg_id"] = cell
    kernel.client.control_channel.send(twin)
    answer = kernel.client.get_control_msg(timeout=PATIENCE)
    assert (answer["msg_type"], answer["parent_header"]["msg_id"]) == ("kernel_info_reply", cell)
    (project / "go").touch()
    assert kernel.reply(cell)["status"] == "ok"
    result = kernel.published(cell, until=lambda message: message["msg_type"] == "execute_result")
    assert any(message["content"].get("data") == {"text/plain": "42"} for message in result)
    assert kernel.value("1 + 1") == 2


@pytest.fixture(scope="class")
def in_a_project(sandbox_home, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        yield


@pytest.mark.usefixtures("in_a_project")
class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name = "sandboxed-python"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello, world')", "def f(x):\n  return x*2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('oops')"
    code_execute_result = (
        {"code": "1+2+3", "result": "6"},
        {"code": "[n*n for n in (1, 2)]", "result": "[1, 4]"},
    )
    code_display_data = (
        {"code": "from IPython.display import HTML; display(HTML('<b>test</b>'))", "mime": "text/html"},
        {"code": "from IPython.display import Math; display(Math('x^2'))", "mime": "text/latex"},
    )
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "search")  # The ordinary kernel fails "range" too.
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"
