"""Random file operations in a staged project give what they give on a plain folder, and so does applying."""

import itertools
import time

import pytest

from kernel_provisioner.control import staging
from kernel_provisioner.control.changes import take_back
from kernel_provisioner.system.paths import remove_tree
from tests.gates.files.differential.cases import SEQUENCES
from tests.gates.files.differential.guests import Plain, Sandboxed
from tests.gates.files.differential.program import picture
from tests.gates.files.differential.sequences import sequence
from tests.gates.files.differential.trial import Trial, same_pictures
from tests.gates.files.test_differential import FIRST_SEED, SECONDS, SEEDS
from tests.kernels import Kernel, manager_for


class StagedTrial(Trial):
    def check_contents(self):
        same_pictures("the project", picture(self.folder), self.starts[min(self.starts)])

    def _compare(self, step, found, expected):
        """docs/staging.md says that a folder may count one link."""
        if step[0].endswith("stat") and isinstance(found, list) and (found[0][0], found[1]) == ("d", 1):
            found[1] = expected[1]
        super()._compare(step, found, expected)


def contents(found):
    """An apply keeps no times, nor a hard link to a name that it leaves alone."""
    return {path: entry[:2] for path, entry in found.items()}


@pytest.fixture(scope="module")
def check(tmp_path_factory, sandbox_home):
    base, numbers = tmp_path_factory.mktemp("differential"), itertools.count()
    (base / "project").mkdir()
    sandboxed, plain = Sandboxed(Kernel(manager_for({"project_mode": "staged"}), base / "project")), Plain()
    kernel = sandbox_home, sandboxed.kernel.id

    def check(items):
        name = f"trial{next(numbers)}"
        folder = base / "project" / name
        trial = StagedTrial(sandboxed, plain, folder, base / "plain" / name, in_project=True)
        trial.run(items)
        first, end = min(trial.starts), picture(trial.plain_folder)

        def shown():
            sandboxed.begin_cell()
            sandboxed.send([("picture",)])
            (found,) = sandboxed.outcomes()
            sandboxed.end_cell()
            return found

        if take_back(*kernel, first, warn=pytest.fail).restored:
            same_pictures("undo", shown(), trial.starts[first])
            assert take_back(*kernel, redo=True, warn=pytest.fail).complete
        if staging.apply(*kernel, warn=pytest.fail).restored:
            same_pictures("the view after apply", contents(shown()), contents(end))
            same_pictures("apply", contents(picture(folder)), contents(end))
            assert take_back(*kernel, first, warn=pytest.fail).complete
            trial.check_contents()
        staging.discard(*kernel, warn=pytest.fail)
        same_pictures("discard", shown(), picture(folder))

    yield check
    plain.stop()
    sandboxed.kernel.stop()
    remove_tree(base)


@pytest.mark.parametrize(
    "name", [name for name, items in SEQUENCES.items() if {item[0] for item in items} <= {"guest", "cell"}]
)
def test_chosen_sequences(check, name):
    check(SEQUENCES[name])


@pytest.mark.timeout(SECONDS + 180)
def test_random_sequences(check):
    deadline = time.monotonic() + SECONDS
    for seed in itertools.count(FIRST_SEED):
        if seed >= FIRST_SEED + SEEDS and time.monotonic() > deadline:
            break
        print(f"Seed {seed}")
        check(sequence(seed, "never"))
