"""Which of the user's own files a claim brings, by its policy and ceilings."""

import os
import shutil
import sys
from dataclasses import replace

import msgspec
import pytest

from kernel_provisioner.backends.base import Shape
from kernel_provisioner.client.launch import describe
from kernel_provisioner.images.host import TOOLS, Image
from kernel_provisioner.warden.tools import Tools
from tests.gates.files.gate import plant

IMAGE = Image(sys.executable, "/env", ("/usr/bin", "/usr/lib"), (), {}, {}, (), (), (), (), {})


@pytest.fixture
def home(tmp_path):
    files = {".gitconfig": "[user]\nname = Ada\n", ".fonts/a.ttf": "", "nltk_data/corpora/a": ""}
    plant(tmp_path / "home", files | {".config/matplotlib/matplotlibrc": "font.size: 3\n"})
    return tmp_path / "home"


@pytest.fixture
def gather(home, project, tmp_path):
    """``gather()`` gives the shared paths, the notes and the ``GuestTools`` of a claim."""

    def gather(environ={}, ceilings={}, image=IMAGE, **settings):  # noqa: B006
        environ = {"HOME": str(home), "JUPYTER_SANDBOX_HOME": str(tmp_path / "state"), **environ}
        state, order, claim = describe("id", project, environ, key=b"", signature_scheme="hmac-sha256")
        claim = msgspec.structs.replace(claim, policy=replace(claim.policy, **settings), ceilings=ceilings)
        tools = Tools(order, image, Shape(1, None), state)
        layout = tools.add_to(type("Layout", (), {"shares": [], "notes": []}), claim)
        paths = [os.path.relpath(share.path, home) for share in layout.shares]
        return paths, layout.notes, tools.describe(claim).tools

    return gather


def test_the_hostile_profile_gets_nothing_of_the_users_and_an_image_only_the_identity(gather):
    paths, _, tools = gather(profile="hostile")
    assert paths == [] and all(name.endswith("/kernel.json") for name in tools.files)
    paths, _, tools = gather(image=msgspec.structs.replace(IMAGE, root="/image", env={"PATH": "/bin"}))
    assert paths == [] and "Ada" in tools.files[tools.env["GIT_CONFIG_SYSTEM"]] and len(tools.files) == 2


def test_folders_stay_within_the_ceiling_on_mounts(gather, home):
    assert gather()[0] == [".fonts", "nltk_data/corpora"]
    paths, _, tools = gather(ceilings={"mounts": [str(home / ".fonts")]})
    assert paths == [".fonts"] and "NLTK_DATA" not in tools.env


def test_a_variable_cannot_name_the_home_folder_or_one_of_another_kind(gather, home):
    plant(home, {"eng.traineddata": "", "papers/a": "", "proj/proj.db": ""})
    environ = {
        "TESSDATA_PREFIX": str(home),
        "GDAL_DATA": str(home / "papers"),
        "PROJ_LIB": str(home / "proj"),
    }
    assert gather(environ)[0] == [".fonts", "nltk_data/corpora", "proj"]


def test_a_jdk_is_shared_without_its_passwords_and_keeps_its_place_on_the_path(gather, home):
    plant(home, dict.fromkeys((".jdk/bin/java", ".jdk/lib/a", ".jdk/conf/management/jmxremote.password"), ""))
    (home / "current").symlink_to(".jdk")
    paths, _, tools = gather({"JAVA_HOME": f"{home}/current", "PATH": f"{home}/current/bin:{home}:/usr/bin"})
    assert paths[2:] == [".jdk/bin", ".jdk/lib"] and tools.env["JAVA_HOME"] == f"{home}/.jdk"
    assert f"/home/sandbox/.local/bin:{home}/.jdk/bin:/usr/local/bin" in tools.env["PATH"]


def test_a_version_managers_shim_does_not_hide_the_real_program(gather, home):
    plant(home, {"shims/pandoc": "#!/bin/sh\n", ".cargo/bin/README": ""})
    for name in ("mise", ".cargo/bin/uv"):
        shutil.copy("/bin/true", home / name)
    (home / "shims/uv").symlink_to(home / "mise")
    assert gather({"PATH": f"{home}/shims"})[0][2:] == [".cargo/bin/uv"]


def test_the_users_own_variables_win_or_follow_ours(gather):
    tools = gather({"GIT_AUTHOR_NAME": "Bob"}, env={"NLTK_DATA": "/x", "PYTHONPATH": "src"})[2]
    assert "NLTK_DATA" not in tools.env and tools.env["PYTHONPATH"] == f"{TOOLS}/python:src"
    assert tools.env["GIT_AUTHOR_NAME"] == "Bob"


def test_settings_that_are_too_large_are_left_out_with_a_note(gather, home):
    plant(home, {".config/matplotlib/stylelib/big.mplstyle": "font.size: 3\n" * 20_000})
    _, (note,), tools = gather()
    assert "big.mplstyle is not in the sandbox" in note and len(msgspec.json.encode(tools)) < 10_000


def test_a_git_in_a_folder_that_a_sandbox_can_write_is_never_run(gather, project):
    plant(project, {"git": f"#!/bin/sh\n: > {project}/ran\n"})
    (project / "git").chmod(0o755)
    assert "Ada" in gather({"PATH": f"{project}:/usr/bin"})[2].files[f"{TOOLS}/gitconfig"]
    assert not (project / "ran").exists()


def test_a_folder_that_holds_jupyters_tokens_is_not_shared(gather, home):
    plant(home, {"proj/proj.db": ""})
    assert "proj" not in gather({"PROJ_DATA": f"{home}/proj", "JUPYTER_RUNTIME_DIR": f"{home}/proj/run"})[0]


def test_a_link_is_followed_to_dotfiles_and_not_to_keys(gather, home):
    plant(home, {".ssh/id": "key", "dotfiles/a.mplstyle": "mine", "dotfiles/type/a.ttf": ""})
    links = {
        ".config/matplotlib/stylelib/a.mplstyle": "dotfiles/a.mplstyle",
        ".config/matplotlib/stylelib/b.mplstyle": ".ssh/id",
        ".local/share/fonts": "dotfiles/type",
        ".local/share/pandoc": ".ssh",
        "nltk_data/models": ".ssh",
    }
    for name, target in links.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(home / target)
    paths, _, tools = gather()
    assert paths == [".fonts", "dotfiles/type", "nltk_data/corpora"]
    assert "mine" in tools.files.values() and "key" not in tools.files.values()


def test_one_downloaded_language_does_not_bring_the_folder_that_it_lies_in(gather, home):
    plant(home, dict.fromkeys(("Downloads/eng.traineddata", "tessdata_best/eng.traineddata"), ""))
    paths, (note,), tools = gather({"TESSDATA_PREFIX": f"{home}/Downloads"})
    assert "Downloads" not in paths and "TESSDATA_PREFIX" not in tools.env and "called tessdata" in note
    assert "tessdata_best" in gather({"TESSDATA_PREFIX": f"{home}/tessdata_best"})[0]
