"""Which backend a sandbox gets."""

from pathlib import Path

from ..errors import SandboxError
from ..images.host import Image
from .base import Backend, Shape
from .gvisor import Gvisor


def choose(isolation: str, state: Path, image: Image, shape: Shape) -> tuple[Backend, str | None]:
    """The backend for an ``isolation`` setting, and a note for the first cell if the choice needs one."""
    if isolation not in ("auto", "gvisor"):
        raise SandboxError(f'isolation = "{isolation}" is not supported by this version of jupyter-sandbox.')
    return Gvisor(state), None
