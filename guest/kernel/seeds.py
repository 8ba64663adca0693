"""Reseeds random generators, so that sandboxes restored from one snapshot draw different numbers."""

from __future__ import annotations

import gc
import os
import random
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# A seed below this was presumably chosen by a programmer. Seeds from the system have 128 bits.
_MAX_EXPLICIT_SEED = 1 << 64

_generators: list[random.Random] = []
_bit_generators: list[Any] = []


@contextmanager
def finding_generators() -> Iterator[None]:
    """Wrap the preloading, and afterwards note each generator that a module has made, such as tempfile's.

    A generator with an explicit seed is meant to be reproducible, and is left alone.
    """
    seeds: dict[int, object] = {}
    kind: Any = random.Random
    original = kind.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seeds[id(self)] = a
        original(self, a, version)

    kind.seed = seed
    try:
        yield
    finally:
        kind.seed = original
    gc.collect()
    for each in gc.get_objects():
        if type(each) is random.Random and not _is_explicit(seeds.get(id(each))):
            _generators.append(each)
    _bit_generators.extend(_unseeded_bit_generators())


def _unseeded_bit_generators() -> Iterator[Any]:
    for each in gc.get_objects():
        if str(getattr(type(each), "__module__", "")).startswith("numpy.random._"):
            sequence = getattr(each, "_seed_seq", None)
            if sequence is not None and not _is_explicit(getattr(sequence, "entropy", 0)):
                yield each


def _is_explicit(seed: object) -> bool:
    return seed < _MAX_EXPLICIT_SEED if isinstance(seed, int) else isinstance(seed, (str, list, tuple))


def reseed(app: Any) -> None:
    """Reseed everything that was seeded before the snapshot. The system's own source is already fresh."""
    random.seed()
    for generator in _generators:
        generator.seed()
    reseed_modules(sys.modules)
    app.session.session = str(uuid.uuid4())
    app.kernel.ident = str(uuid.uuid4())


def reseed_fork(app: Any) -> None:
    """Also reseed the NumPy generators that cells have made without a seed."""
    if "numpy.random" in sys.modules:
        _bit_generators[:] = {
            id(each): each for each in (*_bit_generators, *_unseeded_bit_generators())
        }.values()
    reseed(app)


def reseed_tls() -> None:
    """A rewind repeats what code draws, but no two connections may use the same keys."""
    reseed_modules({name: module for name, module in sys.modules.items() if name == "_ssl"})


def reseed_modules(modules: Mapping[str, Any]) -> None:
    """Reseed the global generators of ``modules``. A preloaded module is passed when a cell imports it."""
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
        for each in _bit_generators:
            each.__init__()
    if "torch" in modules:
        modules["torch"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "_ssl" in modules:
        seed = os.urandom(48)
        modules["_ssl"].RAND_add(seed, len(seed))
