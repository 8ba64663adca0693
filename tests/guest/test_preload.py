"""An import gives the same result as on a plain kernel, or an error that says what to do."""

import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from kernel_provisioner.errors import SandboxError
from tests.kernels import Kernel

SITE = Path(sysconfig.get_path("purelib"))
# Python raises this audit event for each module whose code it runs, so a preloaded one leaves no trace.
WATCH = """
import os, sys
ran = set()
sys.addaudithook(lambda event, args: event == "exec" and ran.add(getattr(args[0], "co_filename", "")))
def imported(name):
    return sys.modules[name].__file__ in ran
"""
LOADED = "' '.join(sorted(n for n in sys.modules if n.startswith(('numpy', 'pandas', 'matplotlib', 'PIL'))))"
FILTERS = "[repr(each) for each in __import__('warnings').filters]"
PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]);"
STYLE = "{k: repr(v) for k, v in plt.rcParams.items()}"
MAPPED = "{line.split(None, 5)[5] for line in open('/proc/self/maps') if ' r-xp ' in line and '/' in line}"

# The cells, and the packages that must still have come from the snapshot.
SCENARIOS = {
    "nothing is changed": (
        [
            "import importlib.util, warnings\nos.mkdir('pandas')",
            "warnings.simplefilter('ignore', BytesWarning)",
            "os.path.realpath(importlib.util.find_spec('pandas').origin)",
            *(LOADED, FILTERS, "import numpy", LOADED, FILTERS),
            *("import PIL.Image, matplotlib", LOADED, "hasattr(matplotlib, 'pyplot')"),
            *("import pandas as pd", LOADED, "type(pd.__spec__.loader), type(pd.__loader__)"),
            "pd.DataFrame({'a': [1.5, 2]}).describe()",
            *(PLOT, STYLE, FILTERS, "%matplotlib agg", PLOT, STYLE, "%matplotlib inline", PLOT),
            "import pickle\npickle.loads(pickle.dumps(pd.Series([1, 2]))).plot();",
        ],
        ["numpy", "pandas", "matplotlib"],
    ),
    "the project and the environment are changed": (
        [
            "os.mkdir('sub')\nos.mkdir('first')",
            "%%writefile sub/pandas.py\nimport numpy\nmine = True",
            "%%writefile sub/matplotlibrc\nlines.linewidth: 7",
            "%%writefile first/tarfile.py\nmine = True",
            "%cd -q sub",
            "import pandas\npandas.mine",
            "sys.path.insert(0, '../first')\nimport tarfile\ntarfile.mine",
            *(PLOT, STYLE),
        ],
        ["numpy"],
    ),
    "pandas is loaded a second time": (
        [
            "os.environ['PANDAS_FUTURE_INFER_STRING'] = '0'",
            "import pandas as pd, pickle\nstr(pd.Series(['a']).dtype)",
            "os.path.realpath(pd._libs.lib.__file__), pd._libs.lib.__spec__.origin == pd._libs.lib.__file__",
            "d = pd.DataFrame({'t': pd.date_range('2020', periods=60, tz='UTC'), 'x': range(60)})",
            "pickle.loads(pickle.dumps(d)).resample('MS', on='t').sum().rolling(2).mean().to_json()",
            "d.to_csv('d.csv')\ntype(pd.read_csv('d.csv', parse_dates=['t']).t[0]) is pd.Timestamp",
            "d.plot(x='t');",
        ],
        ["numpy"],
    ),
    "matplotlib.use": (
        ["import matplotlib\nmatplotlib.use('svg')", PLOT, "plt.get_backend()", STYLE],
        ["matplotlib"],
    ),
    "MPLBACKEND": (["os.environ['MPLBACKEND'] = 'pdf'", PLOT, "plt.get_backend()", STYLE], ["numpy"]),
    "a lazy import": (
        [
            "import importlib.util as u\nspec = u.find_spec('pandas')",
            "spec.loader = u.LazyLoader(spec.loader)",
            "pd = sys.modules['pandas'] = u.module_from_spec(spec)\nspec.loader.exec_module(pd)",
            "pd.Series([1, 2]).sum()",
        ],
        ["pandas"],
    ),
}
QUICK = 3


@pytest.fixture
def plain(sandbox_home, tmp_path):
    manager = KernelManager()
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=argv, language="python")
    (tmp_path / "plain").mkdir()
    kernel = Kernel(manager, tmp_path / "plain")
    yield kernel
    kernel.stop()


def shown(result):
    assert result.error is None, "\n".join(result.reply["traceback"])
    bundles = (each["data"] for each in result.of("execute_result", "display_data"))
    return [each | {"text/html": "text/html" in each} for each in bundles]  # The sandbox rewrites HTML.


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (n >= QUICK)) for n, name in enumerate(SCENARIOS)],
)
def test_cells_give_what_they_give_on_a_plain_kernel(start, plain, name):
    cells, preloaded = SCENARIOS[name]
    kernel = start(preload="auto")
    for cell in (WATCH, *cells):
        ours, theirs = (each.client.execute(cell) for each in (kernel, plain))
        assert shown(kernel.result(ours)) == shown(plain.result(theirs)), cell
    for package in preloaded:
        assert plain.value(f"imported({package!r})")
        assert not kernel.value(f"imported({package!r})")


def test_a_data_folder_with_a_package_s_name_costs_nothing(start, project):
    (project / "numpy").mkdir()
    assert start(preload="auto").value(f"{WATCH}\nimport numpy\nnumpy.ndim([]), imported('numpy')") == (
        1,
        False,
    )


@pytest.mark.slow
def test_a_project_module_on_pythonpath_comes_first(start, project):
    (project / "src").mkdir()
    (project / "src/six.py").write_text("mine = True")
    kernel = start(preload=["six"], env={"PYTHONPATH": str(project / "src")})
    assert kernel.value("import six\nsix.mine")


def test_clones_share_no_random_state(start):
    draw = """
import multiprocessing, random, ssl, tempfile, pandas as pd, numpy as np
[random.random(), np.random.random(), np.random.default_rng().random(), tempfile.mktemp(), ssl.RAND_bytes(9),
 pd.Series(range(999)).sample(9).tolist(), bytes(multiprocessing.current_process().authkey)]
"""
    first, second = (start(preload="auto").value(draw) for _ in range(2))
    assert [one for one, other in zip(first, second, strict=True) if one == other] == []


def wheel(folder, name, source):
    with zipfile.ZipFile(folder / f"{name}-99-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}/__init__.py", source)
        file.writestr(f"{name}-99.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99\n")
        file.writestr(f"{name}-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{name}-99.dist-info/RECORD", "")
    return os.path.basename(file.filename)


@pytest.mark.slow
def test_a_package_that_pip_has_just_upgraded_is_the_one_imported(start, project):
    cycler = (SITE / "cycler/__init__.py").read_text() + "\nCycler.new = True"
    wheels = wheel(project, "pandas", "new = True"), wheel(project, "cycler", cycler)
    kernel = start(preload="auto")
    kernel.value(f"%pip install --no-index -U {' '.join(wheels)}")
    for _ in ("now", "after a restart"):
        assert kernel.value("import pandas\npandas.new")
        assert kernel.value("import matplotlib\nmatplotlib.rcParams['axes.prop_cycle'].new")
        kernel.restart()


@pytest.mark.slow
def test_pandas_finds_an_optional_dependency_that_was_just_installed(start, project):
    source = "__version__ = '99'\ndef set_num_threads(count): pass"
    kernel = start(preload="auto")
    kernel.value(f"%pip install --no-index {wheel(project, 'numexpr', source)}")
    for _ in ("now", "after a restart"):
        assert kernel.value("import pandas\npandas.core.computation.check.NUMEXPR_INSTALLED")
        kernel.restart()


def refusal(kernel, cell):
    """Return the error of an import that must fail without mapping any more compiled code."""
    before = kernel.value(MAPPED)
    result = kernel.run(cell)
    assert result.error == "ImportError"
    assert not [each for each in kernel.value(MAPPED) - before if "/lib-dynload/" not in each]
    return result.reply["evalue"]


@pytest.mark.parametrize("package", ["numpy", "matplotlib"])
def test_another_copy_of_a_compiled_package_is_refused_with_the_remedy(start, project, package):
    shutil.copytree(SITE / package, project / package, ignore=shutil.ignore_patterns("tests", "__pycache__"))
    kernel = start(preload="auto")
    found = kernel.value(f"import importlib.util\nimportlib.util.find_spec({package!r}).origin")
    assert found == str(project / package / "__init__.py")
    message = refusal(kernel, f"import {package}")
    assert message.startswith(f"{package} was preloaded") and found in message
    assert 'preload = "off"' in message


def test_a_variable_that_numpy_reads_is_refused_in_a_cell(start):
    name, kernel = "NUMPY_MADVISE_HUGEPAGE", start(preload="auto")
    kernel.value(f"import os\nos.environ[{name!r}] = '0'")
    message = refusal(kernel, "import numpy")
    assert name in message and "`env`" in message
    kernel.value(f"del os.environ[{name!r}]")
    assert kernel.value("import numpy\nnumpy.ndim([])") == 1


def test_a_setting_that_is_applied_only_after_the_restore_turns_preloading_off(start):
    kernel = start(preload=["numpy"], env={"NUMPY_MADVISE_HUGEPAGE": "0"})
    assert kernel.value(f"{WATCH}\nimport numpy\nimported('numpy')")


def test_matplotlib_is_imported_again_without_loading_its_compiled_code_twice(start, project):
    (project / "matplotlibrc").write_text("lines.linewidth: 7")
    kernel = start(preload="auto")
    before = kernel.value(MAPPED)
    (figure,) = shown(kernel.run(PLOT))
    assert "image/png" in figure and kernel.value("plt.rcParams['lines.linewidth']") == 7
    assert not [each for each in kernel.value(MAPPED) - before if "/lib-dynload/" not in each]


@pytest.mark.slow
def test_a_package_that_fails_to_import_fails_in_its_cell_only(start):
    kernel = start(preload=["encodings.mbcs", "numpy"])  # The first is for Windows.
    assert kernel.run("import encodings.mbcs").error == "ImportError"
    assert kernel.value(f"{WATCH}\nimport numpy\nimported('numpy')") is False


@pytest.mark.slow
def test_a_package_that_is_not_installed_is_named(start):
    with pytest.raises(SandboxError, match="cannot preload nupmy: it is not installed"):
        start(preload=["nupmy"])
