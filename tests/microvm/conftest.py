import psutil
import pytest

from kernel_provisioner.supervisor import client


@pytest.fixture
def vmm_of(sandbox_home):
    """The Firecracker process of a kernel."""

    def vmm_of(kernel):
        warden = psutil.Process(client.request({"op": "status", "id": kernel.id}, sandbox_home)["pid"])
        return next(each for each in warden.children(recursive=True) if each.name() == "firecracker")

    return vmm_of
