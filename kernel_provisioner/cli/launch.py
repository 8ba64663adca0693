"""The kernelspec's ``argv``, which only a client that knows nothing of provisioners runs.

Such a client would not pass the kernelspec's settings, and may render outputs by rules of its own. A
sandbox with other settings than the user chose is not the one that they asked for, so none is started.
"""

import sys

from ..errors import needs_linux

if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit(str(needs_linux()))
    sys.exit(
        "Sandboxed Python was started without its kernel provisioner, so it will not run. Start it through "
        "JupyterLab, Notebook 7, papermill or jupyter_client 8. In an editor, connect to a Jupyter server."
    )
