"""Which of the system's settings enter the host image, tried on a root with secrets planted in it."""

import hashlib
import random
import tomllib

import pytest

from kernel_provisioner.images import etc
from kernel_provisioner.images.credentials import screened
from tests.gates.files.gate import plant
from tests.kernels import ROOT

RECIPE = tomllib.loads((ROOT / "snapshots/host.toml").read_text())
SECRET = "s3cr3t"
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n"


def collect(root, shipped=None):
    rows = [f" /{path} {hashlib.md5(text.encode()).hexdigest()}\n" for path, text in (shipped or {}).items()]
    plant(root, {"var/lib/dpkg/status": "Package: x\nConffiles:\n" + "".join(rows)})
    return etc.collect(RECIPE["settings"], RECIPE["administration"], [], str(root.resolve()))


def test_a_file_enters_as_its_package_shipped_it_and_not_once_it_is_changed(tmp_path):
    shipped = {"etc/maven/settings.xml": "<settings/>", "etc/octave.conf": "1", "etc/profile": "PATH=/bin"}
    plant(tmp_path, shipped | {"etc/maven/settings.xml": f"<x>{SECRET}</x>", "etc/unknown.conf": SECRET})
    assert collect(tmp_path, shipped).files == {"/etc/octave.conf": b"1"}


def test_named_settings_enter_without_the_secrets_in_and_beside_them(tmp_path):
    beside = (
        *("etc/shadow", "etc/pip.conf", "etc/environment", "etc/ssl/private/a.key", "etc/gitconfig"),
        *("etc/fonts/token", "etc/ImageMagick-6/token.xml", "etc/R/Rprofile.site", "etc/texmf/notes"),
        *("etc/java-17/management/jmxremote.password", "etc/java-17/net.properties", "etc/freetds.conf"),
    )
    plant(tmp_path, dict.fromkeys(beside, SECRET))
    policy = f'<a/>\n<policy domain="cache" name="shared-secret" value="{SECRET}"/>\n'
    sources = f"[db]\r\nDriver = PG\r\nUID = {SECRET}\r\nAuth={SECRET}\r\nServer=x;Login={SECRET}\r\n"
    named = {
        "etc/odbc.ini": (f"\ufeff{sources}", "[db]\r\nDriver = PG\r\n"),
        "etc/R/Renviron.site": (f"GITHUB_PAT={SECRET}\nR_LIBS_SITE=/x\n", "R_LIBS_SITE=/x\n"),
        "etc/R/repositories": (f"a https://{SECRET}@cran.example\nb https://b\n", "b https://b\n"),
        "etc/ImageMagick-6/policy.xml": (policy, "<a/>\n"),
        "etc/java-17/security/java.security": (f"a=1\nssl.keyStorePassword = {SECRET}\n", "a=1\n"),
    }
    plant(tmp_path, {path: texts[0] for path, texts in named.items()} | {"etc/fonts/local.conf": KEY})
    plant(tmp_path, {"etc/papersize": SECRET, "private/texmf.cnf": SECRET})
    (tmp_path / "etc/papersize").chmod(0o640)
    (tmp_path / "etc/timezone").symlink_to("shadow")
    (tmp_path / "etc/texmf/web2c").symlink_to(tmp_path / "private")
    found = collect(tmp_path)
    assert found.files == {f"/{path}": texts[1].encode() for path, texts in named.items()}
    assert found.links == {"/etc/timezone": "shadow"}
    assert str(tmp_path / "etc/odbcinst.ini") in found.watched  # Its arrival makes the image stale.


@pytest.mark.parametrize(
    "path",
    [
        *("opt/spark/conf/spark-defaults.conf", "opt/oracle/instantclient_21/network/admin/cwallet.sso"),
        *("opt/jdk-21/conf/management/jmxremote.password", "opt/app/key", "usr/local/etc/npmrc"),
        *("var/lib/postgresql/data", "var/log/auth.log", "etc/fonts/token"),
    ],
)
def test_no_mirrored_folder_holds_a_place_for_secrets(tmp_path, path):
    plant(tmp_path, {path: SECRET, "opt/spark/jars/a.jar": "", "opt/jdk-21/bin/java": ""})
    mirrored = [each for pattern in RECIPE["system"] for each in etc.matches(pattern, str(tmp_path))]
    assert sorted(mirrored) == ["/opt/jdk-21/bin", "/opt/spark/jars"]


def test_a_credential_is_taken_out_wherever_its_line_stands():
    chance = random.Random(18)
    forms = ("password = {}", "API_KEY:{}", "x.token <- '{}'", '"secret": "{}"', "url=https://me:{}@host/")
    for _ in range(200):
        lines = [f"size{number} = {chance.random()}" for number in range(chance.randrange(5))]
        mixed = lines.copy()
        mixed.insert(chance.randint(0, len(lines)), chance.choice(forms).format(SECRET))
        text = chance.choice(("\n", "\r\n")).join(mixed)
        assert screened("/etc/a.conf", text.encode()).decode().splitlines() == lines


def test_a_file_that_a_package_generated_on_this_machine_stays_outside(tmp_path):
    files = {"etc/wiki/config-db.php": f"$dbpass='{SECRET}';", "etc/libreoffice/registry/main.xcd": "<a/>"}
    rows = [f"{hashlib.md5(text.encode()).hexdigest()}  /{path}\n" for path, text in files.items()]
    plant(tmp_path, files | {"var/lib/ucf/hashfile": "".join(rows)})
    assert collect(tmp_path).files == {"/etc/libreoffice/registry/main.xcd": b"<a/>"}
