"""What the tests of deployments share."""

import pytest

from tests.deploy.engine import Engine
from tests.images import samples


@pytest.fixture(scope="session")
def engine(sandbox_home):
    """A Docker engine, which ``DOCKER_HOST`` names. ``engine.client`` is the SDK's client."""
    engine = Engine()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"):
            patch.delenv(name, raising=False)
        patch.setenv("DOCKER_HOST", engine.host)
        yield engine
    engine.stop()


@pytest.fixture(scope="session")
def docker_image(engine):
    """The name of an image in that engine which can run the example notebook."""
    rootfs = samples.python_layer("ipykernel", "pandas", "matplotlib")
    changes = [f"ENV {each}" for each in samples.ENV]
    engine.client.api.import_image_from_data(rootfs, repository="example", tag="1", changes=changes)
    return "example:1"
