"""A project that lasts as long as its sandbox."""

import os
import subprocess
import tempfile
from pathlib import Path

from .. import serving
from ..policy import places
from ..policy.layers import read_admin
from ..state import remove_tree

# Waits for a line. If its input ends without one, the caller has died or let go of the sandbox, and the
# folder is removed once the supervisor has had a moment to end what writes there.
_SWEEPER = """read -r line && exit
for pause in 1 3 10; do
    sleep $pause; chmod -R u+rwX -- "$1"; rm -rf --one-file-system -- "$1" && exit
done"""


def _parent() -> Path:
    """The usual place, unless the administrator keeps projects elsewhere."""
    usual = Path(tempfile.gettempdir()).resolve()
    granted = read_admin(serving.ADMIN_FILE, places.home_of(os.environ))[1].get("project", ())
    if any(map(usual.is_relative_to, granted)):
        return usual
    return next((Path(each) for each in granted if os.access(each, os.W_OK)), usual)


class TemporaryProject:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="jupyter-sandbox-project-", dir=_parent()))
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEPER, "jupyter-sandbox-sweeper", self.path],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def remove(self) -> None:
        remove_tree(self.path)
        self._sweeper.communicate(b"\n")
