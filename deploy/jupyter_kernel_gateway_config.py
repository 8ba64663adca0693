"""A Kernel Gateway for one person, with sandboxed kernels only. Start it in the folder that they may use:

KG_AUTH_TOKEN=... jupyter kernelgateway --config /path/to/jupyter_kernel_gateway_config.py
"""

import os
import sys

c = get_config()  # noqa: F821

if not os.environ.get("KG_AUTH_TOKEN"):
    sys.exit(
        "Set KG_AUTH_TOKEN to a long random value. Without it, anyone who reaches the port gets a kernel."
    )

c.KernelGatewayApp.ip = "127.0.0.1"  # Reach it through SSH, or set certfile and keyfile.
c.KernelGatewayApp.port_retries = 0
c.KernelGatewayApp.kernel_spec_manager_class = "kernel_provisioner.server.lockdown.SandboxedOnly"
c.JupyterWebsocketPersonality.list_kernels = True  # JupyterLab needs it.
c.KernelManager.transport = "ipc"  # Other users of this machine could read a TCP port's output.
# A request may name any folder as its `path`, which would otherwise become its project.
c.SandboxProvisioner.project = os.getcwd()
