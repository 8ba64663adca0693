"""Images, and the runtimes that run them.

An *image* is the read-only root of a sandbox. The ``host`` image mirrors a Python environment and the
system's programs at their own paths, under a made-up /etc. Any other is a *Docker image*, which ``catalog``
fetches and ``oci`` unpacks. A *stamp* is what ``stat`` says of a file: it is how an image or a snapshot is
known to be stale, cheaply enough to check at each start.
"""
