import pytest

from kernel_provisioner.policy import find_project, refusal, resolve


class Machine:
    """A made-up user: a home with a repository in it, and places for each layer's file."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.state = folder / "state"
        self.repo = self.home / "repo"
        self.admin_file = folder / "etc/sandbox.toml"
        self.user_file = self.home / ".jupyter/sandbox.toml"
        self.project_file = self.repo / "jupyter-sandbox.toml"
        self.environ = {"HOME": str(self.home)}
        for each in (self.repo / ".git", self.admin_file.parent, self.user_file.parent):
            each.mkdir(parents=True)

    def folder(self, relative):
        (self.home / relative).mkdir(parents=True, exist_ok=True)
        return self.home / relative

    def resolve(self, folder=None, *, admin=None, user=None, project=None, **layers):
        for path, text in ((self.admin_file, admin), (self.user_file, user), (self.project_file, project)):
            if text is not None:
                path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return resolve(folder or self.repo, environ=self.environ, admin_file=self.admin_file, **layers)

    def project(self, folder, **settings):
        policy = self.resolve(folder, kernelspec=settings).policy
        return find_project(folder, policy, home=self.home, state=self.state, environ=self.environ)

    def refusal(self, path):
        return refusal(path, home=self.home, state=self.state, environ=self.environ)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())
