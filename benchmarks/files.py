"""Everyday file work in a sandbox, in a plain kernel, and under a bare gVisor."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from kernel_provisioner.gates.files.contents import SETTLED

from . import samples, workloads
from .bare import run_bare
from .harness import Bench, Kernel
from .rows import Row
from .workloads import Times

_SOURCE = Path(workloads.__file__).read_text()
_SCRATCH = "os.environ.get('TMPDIR', '/tmp')"
_READ_CSV = "import pandas; began = time.perf_counter(); pandas.read_csv('table.csv')"

_Results = list[list[Times]]  # The rounds of the sandbox, of the plain kernel and of bare gVisor.


def _printed(kernel: Kernel, code: str) -> str:
    return "".join(each["text"] for each in kernel.run(code)[1] if each.get("name") == "stdout")


@contextmanager
def _three(bench: Bench, project: Path, mounts: Sequence[Path] = ()) -> Iterator[Callable[..., _Results]]:
    """Yields a function that times an expression of ``workloads`` in all three, for so many rounds."""
    scratch = bench.project()
    settings = {"pool_size": 0, "mounts": list(map(str, mounts))}
    with Kernel(settings, project) as sandboxed, Kernel(None, project, TMPDIR=str(scratch)) as plain:

        def measure(rounds: int, expression: str, before: str = "") -> _Results:
            code = f"{_SOURCE}\n{before}\nimport json; print(json.dumps({expression}))"
            bare = partial(run_bare, code, [project, scratch, *mounts], {"TMPDIR": str(scratch)})
            trials = partial(_printed, sandboxed, code), partial(_printed, plain, code), bare
            return [list(map(json.loads, each)) for each in bench.in_turns(rounds, *trials)]

        yield measure


def _row(measure: str, results: _Results, step: str | None = None, ratio: float | None = None) -> Row:
    """The row of one step, or of the geometric mean of all."""
    ours, plain, bare = (
        [times[step] if step else geometric_mean(times.values()) for times in rounds] for rounds in results
    )
    return Row(measure, ours, plain, floor=bare, ratio=ratio)


def _steps(where: str, results: _Results, ratios: dict[str, float]) -> Iterator[Row]:
    return (_row(f"{where}: {step}", results, step, ratios.get(step)) for step in results[0][0])


def scratch(bench: Bench) -> Iterator[Row]:
    with _three(bench, bench.project()) as measure:
        results = measure(3, f"ten({_SCRATCH})")
    yield _row("ten workloads in scratch space", results, ratio=3.5)
    yield from _steps("scratch space", results, {})


def project(bench: Bench) -> Iterator[Row]:
    with _three(bench, bench.project()) as measure:
        results = measure(3, "ten(os.getcwd())")
    yield _row("ten workloads in the project", results, ratio=9)
    yield from _steps("project", results, {"write": 4, "read big": 5})


def staged(bench: Bench) -> Iterator[Row]:
    code = f"{_SOURCE}\nimport json; print(json.dumps(ten(os.getcwd())))"
    with (
        Kernel({"pool_size": 0, "project_mode": "staged"}, bench.project()) as one,
        Kernel({"pool_size": 0}, bench.project()) as other,
    ):
        printed = bench.in_turns(3, partial(_printed, one, code), partial(_printed, other, code))
    ours, theirs = ([geometric_mean(json.loads(each).values()) for each in rounds] for rounds in printed)
    yield Row("ten workloads in a staged project", ours, theirs, "not staged")


def tools(bench: Bench) -> Iterator[Row]:
    samples.source_tree((folder := bench.project()) / "sources")
    with _three(bench, folder) as measure:
        results = measure(3, "tools('.')")
    yield _row("command-line tools on a source tree in the project", results, ratio=12)
    yield from _steps("source tree", results, {})


def datasets(bench: Bench) -> Iterator[Row]:
    mount = samples.small_files(bench.project(), 20_000)
    samples.one_folder((folder := bench.project()) / "many", 100_000)
    line = ",".join(["1234.5678"] * 10) + "\n"
    (folder / "table.csv").write_text(line * (100_000_000 // len(line)))
    time.sleep(SETTLED)  # A data set is seldom new, and the guest keeps no pages of a file that is.
    with _three(bench, folder, [mount]) as measure:
        passes = measure(3, f"second_pass({str(mount)!r})")
        yield _row("a second pass over 20,000 small files in a mount", passes, ratio=8)
        yield _row("listing a folder of 100,000 entries", measure(3, "listing('many')"), ratio=8)
        reading = measure(5, "{'csv': time.perf_counter() - began}", _READ_CSV)
        yield _row("`read_csv` of 100 MB from the project", reading, ratio=1.15)


def python(bench: Bench) -> Iterator[Row]:
    samples.wheel(folder := bench.project())
    with _three(bench, folder) as measure:
        yield _row("`pip install` of a large local wheel", measure(3, "install('.')"), ratio=2)
        yield _row("`python -m venv` in the project", measure(3, "venv('.')"), ratio=2)
        yield _row('`python -c "import pandas"`', measure(5, "import_pandas('.')"), ratio=2)


def notebook(bench: Bench) -> Iterator[Row]:
    samples.labelled_images(folder := bench.project())
    with _three(bench, folder) as measure:
        yield _row(
            "a notebook that unpacks 5,000 images and fits a model", measure(3, "notebook('.')"), ratio=1.5
        )


def size(bench: Bench) -> Iterator[Row]:
    def cell(kernel: Kernel) -> float:
        return kernel.run("with open('0/0.txt', 'w') as file: file.write('changed')")[0]

    large, small = (samples.small_files(bench.project(), count) for count in (100_000, 1000))
    with Kernel({"pool_size": 0}, large) as one, Kernel({"pool_size": 0}, small) as other:
        bench.settle(2)
        ours, theirs = bench.in_turns(100, partial(cell, one), partial(cell, other))
    # The aim is no growth at all. The tenth is for noise.
    yield Row("a cell that changes 1 of 100,000 files", ours, theirs, "1 of 1,000", ratio=1.1)
