"""What runs inside the kernel's own process, without privileges.

It is loaded under the name ``_sandbox_kernel``, so that it takes no name that a user's module might want.
"""
