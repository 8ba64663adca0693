"""Makes one clone of a snapshot differ from the others."""

from __future__ import annotations

import gc
import os
import random
import sys
import uuid
from typing import Any

_generators: list[random.Random] = []


def find_generators() -> None:
    """Before the snapshot: note each generator that a module has made, such as the one behind tempfile."""
    _generators[:] = [each for each in gc.get_objects() if type(each) is random.Random]


def reseed(app: Any) -> None:
    """Reseed all that took its randomness before the snapshot. The system's own source is fresh."""
    random.seed()
    for generator in _generators:
        generator.seed()
    modules = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:
        modules["torch"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    _reseed_openssl()
    app.session.session = str(uuid.uuid4())
    app.kernel.ident = str(uuid.uuid4())


def _reseed_openssl() -> None:
    if "_ssl" in sys.modules:
        seed = os.urandom(48)
        sys.modules["_ssl"].RAND_add(seed, len(seed))
