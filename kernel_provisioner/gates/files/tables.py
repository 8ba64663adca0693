"""The nodes and handles that a microVM's Linux holds, as text that a checkpoint can keep.

A node is saved as its name and not its inode, because undo and staged views give a file another inode.
Restoring looks each name up and opens each file through the handlers that serve the guest, so the rules
now in force apply. What is gone or refused is left out, and the guest gets an error when it uses it.
"""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ...errors import GuestFault, SandboxError
from . import wire
from .contents import Contents
from .guards.base import quoted
from .handles import MAX_HANDLES, Handle, Handles
from .reading import Reading
from .report import Report
from .tracked.stand_ins import FIRST_ID
from .tree import MAX_NODES, Node, Tree

MAX_TABLES = 3 << 20  # Characters. With its quotes escaped, the text must fit one message.
MAX_NAMELESS = 1 << 20  # Bytes, in all, of deleted files that are still open. The tables hold their contents.
_MAX_NOTES = 5

_Id = Annotated[int, Meta(gt=wire.ROOT, lt=FIRST_ID // 2)]
_Number = Annotated[bytes, Meta(min_length=8, max_length=8)]  # JSON's readers stop at 63 bits.


class CannotSave(SandboxError):
    """The guest holds something that a restore could not give back."""


class _Node(Struct, array_like=True):
    id: _Id
    parent: _Id | None
    name: Annotated[bytes, Meta(max_length=wire.MAX_PATH)]  # For a share's root, its place in the guest.
    kind: int
    lookups: Annotated[int, Meta(ge=0)]
    number: _Number  # The inode number that the guest has seen.


class _Nameless(Struct, array_like=True):
    node: _Node  # Its parent is the root of its share.
    mode: Annotated[int, Meta(ge=0, le=0o777)]
    contents: Annotated[bytes, Meta(max_length=MAX_NAMELESS)]


class _Handle(Struct, array_like=True):
    id: Annotated[int, Meta(gt=0, lt=FIRST_ID)]
    node: _Id
    access: Literal[0, 1, 2]


class _Saved(Struct):
    format: Literal[1]
    last_node: Annotated[int, Meta(ge=wire.ROOT, lt=FIRST_ID // 2)]
    last_handle: Annotated[int, Meta(ge=0, lt=FIRST_ID)]
    may_write_directly: bool
    nodes: Annotated[list[_Node], Meta(max_length=MAX_NODES)]  # Each comes after its parent.
    nameless: Annotated[list[_Nameless], Meta(max_length=MAX_HANDLES)]
    handles: Annotated[list[_Handle], Meta(max_length=MAX_HANDLES)]


def _parse(text: str) -> _Saved:
    try:
        if len(text) > MAX_TABLES:
            raise ValueError("they are too long")
        saved = msgspec.json.decode(text, type=_Saved)
        nodes = [*saved.nodes, *(each.node for each in saved.nameless)]
        for entries, last in ((nodes, saved.last_node), (saved.handles, saved.last_handle)):
            ids = {each.id for each in entries}
            if len(ids) != len(entries) or max(ids, default=0) > last:
                raise ValueError("an id is repeated or out of range")
    except ValueError as error:
        raise SandboxError(f"the checkpoint's tables of open files are damaged: {error}") from None
    return saved


class Tables:
    def __init__(self, tree: Tree, handles: Handles, reading: Reading, contents: Contents, report: Report):
        self.are_restored = False
        self._tree = tree
        self._handles = handles
        self._reading = reading
        self._contents = contents
        self._report = report

    def save(self) -> str:
        """Call while the guest sends no requests. Raises CannotSave if they could not be restored."""
        tree, handles = self._tree, self._handles
        unnamed = {each.node: each for each in handles.all() if not self._is_in_place(each.node)}
        nameless, room = [], MAX_NAMELESS
        for handle in unnamed.values():
            nameless.append(self._nameless(handle, room))
            room -= len(nameless[-1].contents)
        saved = _Saved(
            format=1,
            last_node=tree.last_id,
            last_handle=handles.last_id,
            may_write_directly=self._contents.may_write_directly,
            nodes=[self._entry(node, node.parent) for node in self._named() if node not in unnamed],
            nameless=nameless,
            handles=[_Handle(each.id, each.node.id, each.access) for each in handles.all()],  # type: ignore[arg-type]
        )
        if len(text := msgspec.json.encode(saved).decode()) > MAX_TABLES:
            raise CannotSave(
                f"{len(saved.nodes):,} shared files and folders are open or watched, which is more than a "
                "checkpoint can hold. Close some of them."
            )
        return text

    def _named(self) -> Iterator[Node]:
        pending = list(self._tree.roots.values())
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()

    def _is_in_place(self, node: Node) -> bool:
        try:
            self._tree.locate(node)
        except OSError:
            return False
        finally:
            self._tree.end_request()
        return True

    def _entry(self, node: Node, parent: Node | None) -> _Node:
        name = os.fsencode(node.name or node.share.target)
        number = wire.U64.pack(self._tree.number(*node.inode))
        return _Node(node.id, parent.id if parent else None, name, node.kind, max(0, node.lookups), number)

    def _nameless(self, handle: Handle, room: int) -> _Nameless:
        node = handle.node
        name = quoted(node.share.shown(node.last_path()))
        try:
            with open(f"/proc/self/fd/{self._handles.held(node)}", "rb") as file:
                status, contents = os.fstat(file.fileno()), file.read(room + 1)
        except OSError:
            raise CannotSave(f"{name} is open, but can no longer be read. Close it.") from None
        if status.st_nlink and self._handles.is_writable(node.inode):  # Later writes would go to a copy.
            raise CannotSave(f"{name} is open for writing, and now has another name. Close it.")
        if len(contents) > room:
            raise CannotSave(
                f"{name} was deleted or replaced but is still open, and a checkpoint holds only "
                f"{MAX_NAMELESS >> 20} MiB of such files. Close it, or use /tmp for temporary files."
            )
        root = self._tree.roots[node.share.name]
        return _Nameless(self._entry(node, root), status.st_mode & 0o777, contents)

    def restore(self, text: str, spare: str) -> None:
        """Call once the shares are in the tree. Copies of deleted files are made in the folder ``spare``."""
        saved, tree = _parse(text), self._tree
        self.are_restored = True
        self._contents.may_write_directly = saved.may_write_directly
        tree.last_id = max(tree.last_id, saved.last_node)
        for root in tree.roots.values():  # Out of the way of the saved ids.
            tree.last_id += 1
            tree.relabel(root, tree.last_id)
        roots = {os.fsencode(root.share.target): root for root in tree.roots.values()}
        nodes: dict[int, Node] = {}
        for entry in saved.nodes:
            node = roots.pop(entry.name, None) if entry.parent is None else self._look_up(entry, nodes)
            if node and node.kind == entry.kind:
                nodes[entry.id] = self._adopt(node, entry)
        copies: dict[int, int] = {}
        try:
            for each in saved.nameless:
                if parent := nodes.get(each.node.parent or 0):
                    copies[each.node.id] = fd = _copy(each, spare)
                    node = tree.nameless(parent.share, os.fsdecode(each.node.name), os.fstat(fd))
                    nodes[each.node.id] = self._adopt(node, each.node)
            self._open_all(saved, nodes, copies)
        finally:
            for fd in copies.values():
                os.close(fd)

    def _look_up(self, entry: _Node, nodes: dict[int, Node]) -> Node | None:
        parent, name = nodes.get(entry.parent or 0), os.fsdecode(entry.name)
        if parent is None or name in parent.children:
            return None
        with suppress(OSError, GuestFault):
            self._reading.lookup(parent.id, memoryview(entry.name + b"\0"))
        self._tree.end_request()
        return parent.children.get(name)

    def _adopt(self, node: Node, entry: _Node) -> Node:
        self._tree.relabel(node, entry.id)
        self._tree.keep_number(node.inode, wire.U64.unpack(entry.number)[0])
        node.lookups = entry.lookups
        return node

    def _open_all(self, saved: _Saved, nodes: dict[int, Node], copies: dict[int, int]) -> None:
        lost: dict[int, None] = {}
        for handle in saved.handles:
            self._handles.last_id = handle.id - 1
            try:
                if (node := nodes.get(handle.node)) is None:
                    raise FileNotFoundError
                if handle.node in copies:
                    self._handles.make_room()
                    self._handles.add(node, os.dup(copies[handle.node]), handle.access)
                else:
                    self._contents.open(node.id, memoryview(wire.OPEN_IN.pack(handle.access)))
            except OSError:
                lost[handle.node] = None
            self._tree.end_request()
        self._handles.last_id = saved.last_handle
        names = {each.id: each.name for each in (*saved.nodes, *(each.node for each in saved.nameless))}
        for id in list(lost)[:_MAX_NOTES]:
            self._report.note(
                f"{quoted(os.fsdecode(names.get(id, b'')))} was open at the checkpoint, but is now missing "
                "or not allowed. Reading or writing through that open file will fail.",
                urgent=True,
            )


def _copy(saved: _Nameless, folder: str) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(saved.contents)
        os.fchmod(file.fileno(), saved.mode | stat.S_IRUSR)
        return os.dup(file.fileno())
