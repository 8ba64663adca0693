"""A secret whose source is a .env file."""

import json
import os
import random
import subprocess

import pytest
from dotenv import dotenv_values

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.network import secrets
from kernel_provisioner.policy import Policy, dotenv
from kernel_provisioner.policy.secrets import parse_secrets
from kernel_provisioner.protocol.gates import ClaimNetwork
from tests.kernels import Kernel, manager_for

from .servers import Site

VALUE = "sk-0123456789abcdef"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def load(project, source=".env", hide=(), shares_project=True, **more):
    entry = {"dotenv": source, "hosts": ["api.example.org"], **more}
    policy = Policy(secrets=parse_secrets({"KEY": entry}), hide=hide)
    root, home = str(project) if shares_project else None, str(project.parent)
    claim = ClaimNetwork("id", policy, {}, home, "python", [str(project)], project=root)
    return [secret.value.decode() for secret in secrets.load(claim, {"HOME": home, "OTHER": "the host's"})]


def refusal(project, **options):
    with pytest.raises(SandboxError) as caught:
        load(project, **options)
    assert VALUE not in str(caught.value) and "KEY" in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        f"KEY={VALUE}",
        f"# keys\r\nexport KEY = '{VALUE}'  # mine\r\nB=2\r\n",
        f'KEY=old-value\n\n  KEY="{VALUE}"\n#KEY=older\nMY_KEY=another\n',
        f"KEY={VALUE} # until May\nthis line is prose\n",
        f'PEM="-----BEGIN\nKEY=inside\n-----END"\nKEY={VALUE}\n',
        f"START=sk-\nKEY=${{START}}${{NONE:-{VALUE[3:]}}}\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_value_that_python_dotenv_gives(project, text, encoding):
    (project / ".env").write_bytes(text.encode(encoding))
    assert load(project) == [dotenv_values(project / ".env", encoding=encoding)["KEY"]] == [VALUE]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"OTHER=1\n", "is missing or empty"),
        (b"KEY=\n", "is missing or empty"),
        (f'A=1\n\nKEY="{VALUE}\n'.encode(), "line 3 is not of the form"),
        (f"KEY: {VALUE}\n".encode(), "line 1 is not of the form"),
        (b"KEY=${OTHER}\n", "no earlier line sets"),
        (b"KEY=caf\xe9-au-lait\n", "not UTF-8"),
        (b'KEY="two\nlines"\n', "one line"),
        (b"A=12345678\n" + b"A=${A}${A}\n" * 60 + b"KEY=${A}\n", "too long"),
        (b"#" * (dotenv.MAX_SIZE + 1), "larger than"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_stops_the_launch_with_the_file_the_key_and_the_cause(project, data, cause):
    (project / ".env").write_bytes(data)
    text = refusal(project)
    assert cause in text and str(project / ".env") in text


def test_an_optional_secret_is_left_out_where_a_project_lacks_it(project):
    assert "optional = true" in refusal(project)
    assert load(project, optional=True) == load(project, optional=True, shares_project=False) == []
    (project / ".env").mkdir()
    assert load(project, optional=True) == []
    (project / ".env/.env.local").write_text(f"KEY={VALUE}")
    (project / ".env/pyvenv.cfg").touch()
    assert "Python environment" in refusal(project, source=".env/.env.local", optional=True)


def test_a_file_that_the_sandbox_could_read_or_plant_is_refused(project):
    for name in ("keys.txt", ".env", ".env.example"):
        (project / name).write_text(f"KEY={VALUE}")
    assert 'hide = ["/keys.txt"]' in refusal(project, source="keys.txt")
    assert "can read and change" in refusal(project, source=str(project / "keys.txt"))
    assert "can read and change" in refusal(project, source=".env.example")
    assert "can read and change" in refusal(project, hide=("!.env",))
    assert load(project, source="keys.txt", hide=("/keys.txt",)) == [VALUE]


def test_no_link_in_the_project_redirects_it(project):
    (project.parent / "other").mkdir()
    (project.parent / "other/.env").write_text(f"KEY={VALUE}")
    (project / ".env").symlink_to("../other/.env")
    (project / "config").symlink_to("../other")
    (project.parent / "way").symlink_to("project/config")
    assert "is a link" in refusal(project)
    assert "is a link" in refusal(project, source="config/.env")
    assert "leads through" in refusal(project, source="~/way/.env")
    assert load(project, source="~/other/.env") == [VALUE]
    os.link(project.parent / "other/.env", project / ".env.second")
    assert "second name" in refusal(project, source=".env.second")
    os.mkfifo(project / ".env.pipe")
    assert "not a regular file" in refusal(project, source=".env.pipe")


def test_a_file_that_git_tracks_is_refused(project):
    (project / ".env").write_text(f"KEY={VALUE}")
    subprocess.run(["git", "init", "-q", project], check=True)
    assert load(project) == [VALUE]
    subprocess.run(["git", "-C", project, "add", "-f", ".env"], check=True)
    assert "git tracks it" in refusal(project)
    subprocess.run(["git", "-C", project, "update-index", "--split-index"], check=True)
    assert "split index lists it" in refusal(project)
    for remedy in (["rm", "-q", "--cached", ".env"], ["update-index", "--no-split-index"]):
        subprocess.run(["git", "-C", project, *remedy], check=True)
    subprocess.run(["git", "-C", project, "update-index", "--split-index"], check=True)
    assert load(project) == [VALUE]


@pytest.mark.parametrize("source", ["", "../.env", "a/../../.env", "config/", VALUE, f"KEY={VALUE}.x", True])
def test_a_bad_path_is_refused_and_not_repeated(source):
    with pytest.raises(SandboxError, match="`dotenv` is the path") as caught:
        parse_secrets({"KEY": {"dotenv": source, "hosts": ["api.example.org"]}})
    assert VALUE not in str(caught.value)


def test_any_bytes_give_a_value_or_a_cause():
    chance = random.Random(18)
    pieces = [
        b"KEY",
        b"A",
        b"=",
        b"\n",
        b"\r",
        b'"',
        b"'",
        b"${",
        b"}",
        b":-",
        b"#",
        b" ",
        b"\\",
        b"\xff",
        b"\0",
    ]
    for _ in range(2000):
        data = b"".join(chance.choices(pieces, k=chance.randrange(20)))
        assert all(key.isupper() for key in dotenv.keys(data))
        try:
            assert len(dotenv.value_of("KEY", data)) <= 20 * len(data)
        except dotenv.Unreadable as error:
            assert str(error).startswith("line ")


def test_the_note_gives_the_line_that_makes_the_key_work(sandbox_home, project, authority, closing):
    site = closing(Site(certificate=authority.issue_cert("localhost")))
    host = f"host.internal:{site.port}"
    authority.cert_pem.write_to_path(project.parent / "ca.pem")
    settings = project.parent / "sandbox.toml"
    settings.write_text(f'allow_hosts = ["{host}"]\n')
    (project / ".env").write_text(f'export MY_KEY="{VALUE}"\r\nc3RyYXkgbGluZQ==\n')
    environ = {"SSL_CERT_FILE": str(project.parent / "ca.pem"), "JUPYTER_SANDBOX_POLICY": str(settings)}
    kernel = Kernel(manager_for({}), project, env=os.environ | environ)
    try:
        note = kernel.run("import dotenv; dotenv.load_dotenv()").stderr
        assert str(settings) in note and VALUE not in note and "c3Ry" not in note
        with open(settings, "a") as file:
            file.write(note.split("`")[1].replace("api.example.org", host))
        kernel.restart()
        result = kernel.run(
            "import dotenv, os, requests; dotenv.load_dotenv()\n"
            f"print(requests.get('https://{host}', headers={{'X-Key': os.environ['MY_KEY']}}).text)"
        )
        assert result.stderr == "" and site.requests[-1].headers["X-Key"] == VALUE
        assert VALUE not in result.stdout + json.dumps(kernel.records())
        assert kernel.raises("open('.env', 'w')") == "PermissionError"
        (project / ".ipynb_checkpoints").mkdir()
        (project / ".ipynb_checkpoints/.env-checkpoint").write_text(VALUE)
        assert kernel.raises("open('.ipynb_checkpoints/.env-checkpoint')") == "FileNotFoundError"
    finally:
        kernel.stop()
