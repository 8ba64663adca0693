"""What the guest may see and change in a share.

Vocabulary
    hidden     Invisible: left out of listings, not found by name, and impossible to create.
    protected  Read-only, whether or not it exists yet.
    authored   A notebook or git config that this kernel made and nobody has touched since. Files of
               these kinds are protected unless they are authored.
    anchor     A path that is hidden or protected because of what it is, not what it is called: a Python
               environment, git's hooksPath, the target of a protected link.
    survey     The one walk of the project that finds its links and anchors.
    turn       A lock that sandboxes on one project hold from a decision until its change is made.

Invariants
    Names are compared folded, as a filesystem that ignores case would compare them.
    Moving a folder is judged as moving each thing in it.
    No change of the guest's leaves a link leading anywhere new that is outside, hidden or protected.
"""
