"""Serves a staged share: a part of the kernel's layer (see the package ``staged``) over its folder.

Vocabulary
    level    One of the folders that make up the view. From the top: the part's files, a fork's base, and
             the project.
    holder   The level's folder in which a name is to be found.
    take     To copy a name to the top level, with the folders above it, before it is changed there.
    release  To let a name that has nothing staged show as the project has it again.

Invariants
    Only the top level is ever changed, or opened for writing. ``View.admit`` checks each descriptor.
    Taking a name changes nothing that the guest can see, so neither undo nor the audit log hears of it.
    The guards judge the view when the guest makes a change, and the project when a person applies it.
"""
