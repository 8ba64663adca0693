import pytest

from kernel_provisioner.server.shared_paths import in_project, linux_spelling


@pytest.mark.parametrize(
    ("given", "spelling"),
    [
        (r"C:\Users\Ada\a b.ipynb", "/mnt/c/Users/Ada/a b.ipynb"),
        ("d:/work", "/mnt/d/work"),
        (r"\\wsl$\Debian\home\ada", "/home/ada"),
        (r"\\WSL.localhost\Debian\home\ada", "/home/ada"),
        (r"\\server\share\a", r"\\server\share\a"),
        ("C:a", "C:a"),
        (r"/Users/ada/a\b", r"/Users/ada/a\b"),
    ],
)
def test_a_windows_path_is_spelt_as_in_wsl(given, spelling):
    assert linux_spelling(given) == spelling


def test_only_a_path_in_the_project_is_found(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "out").symlink_to(tmp_path)
    monkeypatch.chdir(project)
    assert in_project(project, f"{project}/a.ipynb") == f"{project}/a.ipynb"
    assert in_project(project, rf"\\wsl$\Debian{project}\sub") == f"{project}/sub"
    for path in (f"{project}/../a", f"{project}2/a", f"{project}/out/a", "a", f"{project}/\0"):
        assert in_project(project, path) is None
    # A second name for the same folder stands for a spelling that a file system takes as the same.
    (other := tmp_path / "PROJECT").symlink_to(project)
    assert in_project(other, f"{project}/a.ipynb") == f"{other}/a.ipynb"
