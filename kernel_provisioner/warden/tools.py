"""Gathers what a claim brings for everyday tools. It runs in the worker, with the user's rights."""

from pathlib import Path

from ..backends.base import Shape
from ..backends.snapshots import kernel_environment
from ..images import identity, kernelspecs, user
from ..images.host import TOOLS, Image
from ..policy.environment import variables
from ..protocol.agent import GuestTools
from ..protocol.launch import Claim, Order
from ..protocol.worker import Described, Layout


class Tools:
    """Create it before the claim, because reading the recipe takes time."""

    def __init__(
        self, order: Order, image: Image, shape: Shape, state: Path, first: str | None = None
    ) -> None:
        """``first`` is a folder of programs that the backend puts first on PATH."""
        self._order, self._image, self._state = order, image, state
        self._path = ":".join(filter(None, (first, kernel_environment(image, shape)["PATH"])))
        self._found = GuestTools()
        self._sources: list[str] = []
        user.recipe()

    def add_to(self, layout: Layout, claim: Claim) -> Layout:
        shared = [
            each for share in layout.shares if share.area != "scratch" for each in (share.path, share.target)
        ]
        files = user.UserFiles(self._image, claim, Path(self._order.home), self._state, shared, self._path)
        self._found, self._sources = files.tools, files.sources
        layout.shares.extend(files.shares)
        layout.notes.extend(files.notes)
        return layout

    def describe(self, claim: Claim) -> Described:
        """This comes after ``add_to``, while the gates are at work, because it waits for git."""
        order, image, found = self._order, self._image, self._found
        git = GuestTools()
        if claim.policy.profile != "hostile":
            git = identity.for_git(image, claim.project, claim.environ)
        specs = kernelspecs.for_guest(order.python, order.image, image.prefix, claim.environ)
        # The user's own `env` wins, except that our folders go in front of these two lists.
        env = {name: value for name, value in (found.env | git.env).items() if name not in claim.policy.env}
        chosen = image.env | variables(claim.policy, claim.environ)
        for name, folder in (("PYTHONPATH", f"{TOOLS}/python"), ("JUPYTER_PATH", kernelspecs.FOLDER)):
            env[name] = ":".join(filter(None, (folder, chosen.get(name))))
        return Described(GuestTools(found.files | git.files | specs, env, found.arguments), self._sources)
