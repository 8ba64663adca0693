"""Checkpoints on disk: one *store* for each kernel id, private to its user.

    checkpoints/KERNEL/index        which checkpoints exist, and how they relate to the cells
    checkpoints/KERNEL/manifests/   for each checkpoint, its files and where their pages are
    checkpoints/KERNEL/packs/       the pages, and beside each pack the hashes of its pages
    checkpoints/KERNEL/draft/       the backend's files, until their pages are in a pack
    checkpoints/KERNEL/image/       the backend's files again, checked and ready for a restore

A *blob* is one file's contents, as a list of ranges in packs. A page that an earlier checkpoint has is not
stored again. A *tree* is a folder that a checkpoint holds whole, such as the guest's /tmp.

- A checkpoint exists once the index names it, and the index is replaced atomically.
- A page that a checkpoint uses never changes. So a save that fails or is killed harms no earlier one.
- Nothing is restored unless its hash is right.
"""

from .index import Index, read_index, store_folder
from .store import Manifest, Store

__all__ = ["Index", "Manifest", "Store", "read_index", "store_folder"]
