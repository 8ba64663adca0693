"""What goes on the disks, and in which layer."""

import os
import shlex
import shutil
import tomllib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from ...errors import SandboxError
from ...system.paths import shipped
from .. import etc, stamps
from ..host import Image, within
from .libraries import add_libraries
from .tree import FOLDER, Tree

INIT = "/.sandbox/init"

# A package this large gets a layer of its own, so that installing another does not copy it again. Each layer
# is a device, and Firecracker has interrupts for about 17.
LARGE_PACKAGE = 48 << 20
_MAX_LARGE = 6

_AGENT = "/.sandbox/guest"
_START = "/.sandbox/start"
_EMPTY = "/.sandbox/empty"
_SITES = ("site-packages", "dist-packages")


def plan(image: Image, programs: Iterable[str]) -> list[Tree]:
    """The layers, lowest first. Files that change least often are in the lowest layers."""
    if image.root:
        return [_launcher(image), Tree.beneath(image.root), _agent()]
    system = _system()
    environment = Tree()
    for path in image.environment:
        environment.mirror(path, image.unused)
    for link in environment.links():
        if within(os.path.realpath(link), image.unused):
            environment.mirror(link)

    further = Tree()
    for link in environment.links():
        target = os.path.realpath(link)
        if os.path.isfile(target) and target.startswith(tuple(f"{folder}/" for folder in image.system)):
            further.follow(link)
    for program in programs:
        _add_program(further, program)
        for companion in _companions(os.path.basename(program)):
            further.mirror(companion)
    add_libraries(further, [*_loadable(environment), *_loadable(further)])
    present = system.keys() | environment.keys()
    further = Tree.of((path, entry) for path, entry in further.items() if path not in present)
    return [system, *_split(environment), further, _generated(image)]


def identity(programs: Iterable[str]) -> stamps.Stamps:
    """Stamps that change with the recipe, or when a tool or one of ``programs`` is installed or upgraded."""
    return stamps.versions([*_recipe()["path"], *sources(programs)])


def sources(programs: Iterable[str]) -> list[str]:
    """The recipe's own files, and ``programs``."""
    ours = shipped("snapshots") / "disk.toml", shipped("guest") / "microvm" / "init.sh"
    return [*filter(None, map(_find_program, programs)), *map(str, ours)]


def trial_tree(script: str) -> Tree:
    """The smallest tree that can boot and run a shell script."""
    tree = _bootable(script)
    add_libraries(tree, _loadable(tree))
    return tree


@cache
def _recipe() -> dict[str, Any]:
    return tomllib.loads((shipped("snapshots") / "disk.toml").read_text())


def _find(name: str) -> str | None:
    """A program that this user may both run and read."""
    return shutil.which(name, os.R_OK | os.X_OK, os.pathsep.join(_recipe()["path"]))


def _find_program(program: str) -> str | None:
    if os.path.isabs(program):
        return program
    return None if "/" in program else _find(program) or shutil.which(program)


def _companions(name: str) -> list[str]:
    """The paths that the recipe adds to a program, of those that this user can read."""
    needs = [need for each in _recipe()["companions"] if name in each["programs"] for need in each["needs"]]
    found = (path for need in needs for path in (etc.matches(need) if "/" in need else [_find(need)]))
    return [path for path in found if path and os.access(path, os.R_OK)]


def _bootable(script: str) -> Tree:
    tree = Tree()
    for folder in _recipe()["path"]:
        tree.follow(folder)
    for name in _recipe()["boot"]:
        if not (found := _find(name)):
            raise SandboxError(f"A microVM needs this machine's `{name}` to boot. Install it.")
        _add_program(tree, found)
    for folder in ("/dev", "/proc", "/.sandbox/boot"):
        tree.put(folder, FOLDER)
    path = ":".join(_recipe()["path"])
    tree.write(INIT, f"#!/bin/sh\nset -e\nPATH={path}\n{script}".encode(), executable=True)
    return tree


def _init(lowest: str, start: list[str]) -> str:
    return (
        f"lowest={lowest}\nset -- {shlex.join(start)}\n" + (shipped("guest") / "microvm/init.sh").read_text()
    )


def _agent_command(image: Image) -> list[str]:
    return [image.python, "-I", "-S", "-B", _AGENT, "microvm"]


def _launcher(image: Image) -> Tree:
    """The layer that boots a Docker image, which may lack a shell or mount. The guest's root omits it."""
    variables = shlex.join(f"{name}={value}" for name, value in image.agent_env().items() if name != "PATH")
    tree = trial_tree(f"export {variables}\n{_init(_EMPTY, _agent_command(image))}")
    tree.put(_EMPTY, FOLDER)
    return tree


def _system() -> Tree:
    tree = _bootable(_init("/", [_START]))
    for found in filter(None, map(_find, _recipe()["tools"])):
        _add_program(tree, found)
    for path in _recipe()["data"]:
        tree.mirror(path)
    add_libraries(tree, _loadable(tree), _recipe()["libraries"])
    return tree


def _add_program(tree: Tree, program: str) -> None:
    """Add a program, by name or path, and the interpreter in its ``#!`` line. A folder is added whole."""
    found = _find_program(program)
    if not found or not (real := tree.follow(found)):
        raise SandboxError(f"`programs` names {program!r}, which was not found. Give its full path.")
    if tree[real] == FOLDER:
        tree.mirror(real)
        return
    if os.path.dirname(found) not in _recipe()["path"]:
        tree.link(f"{_recipe()['path'][0]}/{os.path.basename(found)}", found)
    with open(real, "rb") as file:
        line = os.fsdecode(file.readline(256))
    if line.startswith("#!"):
        for interpreter in filter(None, map(_find, line[2:].split())):
            tree.follow(interpreter)


def _loadable(tree: Tree) -> list[str]:
    return [
        path for path, entry in tree.host_files() if entry.mode & 0o111 or ".so" in path.rpartition("/")[2]
    ]


def _split(environment: Tree) -> list[Tree]:
    """Split the environment into layers: Python itself, each of the largest packages, and the rest."""
    packages = {path: _package(path) for path in environment}
    sizes: Counter[str] = Counter()
    for path, package in packages.items():
        sizes[package] += environment[path].size
    del sizes[""]
    large = sorted(package for package, size in sizes.most_common(_MAX_LARGE) if size >= LARGE_PACKAGE)
    layers = {name: Tree() for name in ("", *large, "others")}
    for path, package in packages.items():
        layers.get(package, layers["others"]).put(path, environment[path])
    return list(layers.values())


def _package(path: str) -> str:
    """The entry of site-packages or dist-packages that contains ``path``, or "" if there is none."""
    for site in _SITES:
        before, found, after = path.partition(f"/{site}/")
        if found:
            return before + found + after.partition("/")[0]
    return ""


def _agent() -> Tree:
    tree = Tree()
    tree.put("/dev", FOLDER)
    for source in shipped("guest").rglob("*.py"):
        tree.write(f"{_AGENT}/{source.relative_to(shipped('guest'))}", source.read_bytes())
    return tree


def _generated(image: Image) -> Tree:
    tree = _agent()
    for path, target in image.links.items():
        tree.link(path, target)
    for path, content in image.files.items():
        tree.write(path, content, executable=os.path.basename(os.path.dirname(path)) == "bin")
    tree.write(_START, os.fsencode(f"#!/bin/sh\nexec {shlex.join(_agent_command(image))}\n"), executable=True)
    return tree
