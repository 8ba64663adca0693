"""Which of the host's environment variables enter a sandbox."""

import re
from collections.abc import Mapping

from .settings import Policy

# The host's variables that enter a sandbox unasked. Each is read as Python starts or as a library is
# imported, so they are part of the snapshot. None holds a secret, and no other enters.
_PASSED = re.compile(
    r"LANG|LANGUAGE|LC_[A-Z]+|TZ|NO_COLOR|PYTHON(HASHSEED|UTF8|WARNINGS|DONTWRITEBYTECODE)|MPLBACKEND"
    r"|(OMP|OPENBLAS|MKL|NUMEXPR|NUMBA)_(NUM|MAX)_THREADS|OPENBLAS_(CORETYPE|L2_SIZE)|NPY_DISABLE_CPU_FEATURES"
    r"|CONDA_PREFIX|GDAL_DATA|PROJ_(DATA|LIB)|JAVA_HOME|R_HOME"
)
# Variables that are read as Python starts. If the policy passes one, it must be in the snapshot too.
_EARLY = re.compile(r"(LD_|PYTHON|MALLOC_|OMP_|OPENBLAS_|MKL_|NUMEXPR_|NPY_|MPL|PANDAS_)\w*")
# Variables that describe the host's files or locales, which a Docker image does not share.
_HOST_ONLY = re.compile(r"LANG|LANGUAGE|LC_[A-Z]+|CONDA_PREFIX|GDAL_DATA|PROJ_(DATA|LIB)|JAVA_HOME|R_HOME")
_ENGINE = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")


def engine_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables with which the host finds its Docker engine."""
    return {name: environ[name] for name in _ENGINE if name in environ}


def is_passed_unasked(name: str) -> bool:
    return bool(_PASSED.fullmatch(name))


def is_read_at_start(name: str) -> bool:
    return bool(_PASSED.fullmatch(name) or _EARLY.fullmatch(name))


def variables(policy: Policy, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables of the host and the policy that the kernel gets."""
    passed = {name: value for name, value in environ.items() if _PASSED.fullmatch(name)}
    if policy.image != "host":
        passed = {name: value for name, value in passed.items() if not _HOST_ONLY.fullmatch(name)}
    chosen = {name: environ.get(name) if value is None else value for name, value in policy.env.items()}
    passed |= {name: value for name, value in chosen.items() if value is not None}
    return {name: value for name, value in passed.items() if name not in policy.secrets}
