"""Keeps the project's originals for undo, and decides what happens when one cannot be kept."""

from .tree import Share


class Keeper:
    def before_change(self, share: Share, path: str) -> None:
        pass

    def before_remove(self, share: Share, path: str) -> None:
        pass

    def before_rename(self, share: Share, old: str, new: str) -> None:
        pass
