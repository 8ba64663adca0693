"""JupyterHub on one machine, with sandboxed kernels only. See docs/deployment.md.

It expects the machine's service to be running, and this Hub to be installed in the same environment as
jupyter-sandbox. Members of the Unix group `jupyter` log in with their passwords.
"""

import asyncio
import os
import pwd
import subprocess
import sys
from pathlib import Path

c = get_config()  # noqa: F821

c.JupyterHub.bind_url = "http://127.0.0.1:8000"  # Put a TLS proxy in front, or set ssl_cert and ssl_key.
c.PAMAuthenticator.allowed_groups = {"jupyter"}


async def make_work_folder(spawner):
    """Make ~/work, because a home folder cannot be a project.

    The command runs as the user, so that root never follows a link that the user made.
    """
    user = pwd.getpwnam(spawner.user.name)
    command = ["mkdir", "-p", "-m", "700", os.path.join(user.pw_dir, "work")]
    await asyncio.to_thread(
        subprocess.run, command, user=user.pw_uid, group=user.pw_gid, extra_groups=[], check=True
    )


c.Spawner.pre_spawn_hook = make_work_folder
c.Spawner.notebook_dir = "~/work"
c.Spawner.cmd = [str(Path(sys.prefix, "bin/jupyterhub-singleuser"))]
c.Spawner.environment = {
    "JUPYTER_SANDBOX_SERVICE": "/run/jupyter-sandbox/socket",
    # The kernels' sockets go here. With a long user name, the default exceeds a socket path's limit.
    "JUPYTER_RUNTIME_DIR": lambda spawner: os.path.expanduser(f"~{spawner.user.name}/.jupyter/run"),
}
c.Spawner.args = ["--KernelManager.transport=ipc"]  # Any user could read a kernel's output from a TCP port.
# A kernel holds its share of the user's quota until it is shut down, so two idle hours shut it down.
c.Spawner.args += [
    "--MappingKernelManager.cull_idle_timeout=7200",
    "--MappingKernelManager.cull_connected=True",
]

# The locked-down mode. Without these lines, users also get ordinary kernels and terminals.
c.Spawner.args += ["--ServerApp.kernel_spec_manager_class=kernel_provisioner.server.lockdown.SandboxedOnly"]
c.Spawner.disable_user_config = True
c.Spawner.environment["PYTHONNOUSERSITE"] = "1"
