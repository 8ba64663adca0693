"""The presets other than @pip: their rules, and each service's own client against a mock of that service."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from importlib import import_module

import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.network.rules import Denied, Destination, Rules
from kernel_provisioner.policy import PolicyError, check_ceiling
from kernel_provisioner.policy.hosts import PRESETS, parse_rule
from kernel_provisioner.server import offers
from tests.kernels import Kernel, manager_for

from .servers import Proxy, Site

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def judge(rules, request, carries=""):
    method, url = request.split()
    host, slash, path = url.partition("/")
    try:
        rules.lookup(host)
        rules.connect(to := Destination(host, 443))
        assert rules.narrows(to, None)
        return rules.request(to, None, method, slash + path, carries)
    except Denied:
        return None


@pytest.mark.parametrize(
    ("preset", "request_line"),
    [
        ("@huggingface", "HEAD huggingface.co/a/b/resolve/refs%2Fpr%2F1/model.bin"),
        ("@huggingface", "POST huggingface.co/api/datasets/a/b/paths-info/refs%2Fconvert%2Fparquet"),
        ("@huggingface", "GET us-east1.us.gcp.cdn.hf.co/file"),
        ("@github", "POST github.com/a/.github.git/git-upload-pack"),
        ("@github", "POST github.com/a/b.git/info/lfs/objects/batch"),
        ("@github", "GET release-assets.githubusercontent.com/file"),
        ("@conda", "GET repo.anaconda.com/pkgs/main/noarch/repodata.json.zst"),
        ("@npm", "GET registry.npmjs.org/@scope%2fname"),
        (None, "POST huggingface.co/api/models/a/b/commit/main"),
        (None, "POST huggingface.co/api/models/a/paths-info/discussions"),
        (None, "POST huggingface.co/api/models/a/b/paths-info/..%2Fcommit%2Fmain"),
        (None, "POST cas-server.xethub.hf.co/v1/xorbs/default/0"),
        (None, "GET someone-app.hf.space/"),
        (None, "POST github.com/a/b.git/git-receive-pack"),
        (None, "POST github.com/a/b/issues/git-upload-pack"),
        (None, "POST github.com/../gists/git-upload-pack"),
        (None, "POST api.github.com/gists"),
        (None, "POST api.github.com/a/b/git-upload-pack"),
        (None, "PUT github-cloud.githubusercontent.com/file"),
        (None, "GET uploads.github.com/"),
        (None, "POST conda.anaconda.org/"),
        (None, "GET api.anaconda.org/"),
        (None, "PUT registry.npmjs.org/name"),
        (None, "POST registry.npmjs.org/-/v1/login"),
    ],
)
def test_a_preset_allows_downloads_only(preset, request_line):
    assert judge(Rules(PRESETS), request_line) == preset
    assert judge(Rules(set(PRESETS) - {preset}), request_line) is None
    assert judge(Rules(PRESETS), request_line, carries="a header that overrides its method") is None


def test_presets_are_denied_revoked_and_capped_like_other_rules():
    fetch = "POST github.com/a/b/git-upload-pack"
    for denied in ("@github", "github.com", "* github.com/a/*"):
        assert judge(Rules(["@github"], [denied]), fetch) is None
    rules = Rules(["@GitHub"])
    assert rules.may_inspect() and rules.without_rule(parse_rule("@github")) == []
    with pytest.raises(SandboxError, match="'@github' also allows it"):
        rules.without_rule(parse_rule("github.com"))
    with pytest.raises(PolicyError):
        check_ceiling({"allow_hosts": ["@pip", "github.com"]}, "allow_hosts", "@github")
    with pytest.raises(Denied) as denial:
        rules.lookup("huggingface.co")
    assert denial.value.remedy == "@huggingface"
    blocked = {"type": "net", "verdict": "denied", "rule": "default", "op": "lookup", "host": "github.com"}
    assert offers.rule_for(blocked, {}) == "@github"
    assert offers.rule_for(blocked, {"allow_hosts": ["github.com"]}) == "github.com"
    assert offers.rule_for(blocked | {"op": "request", "port": 443}, {}) == "github.com"


def archive(mode, files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def as_json(value):
    return lambda request: request.reply(json.dumps(value).encode(), Content_Type="application/json")


class Pages(dict):
    def get(self, path):
        return super().get(path, lambda request: request.reply(b"", 404))


@pytest.fixture(scope="module")
def services(authority):
    hosts = "github.com huggingface.co cas-server.xethub.hf.co transfer.xethub.hf.co us.aws.cdn.hf.co"
    hosts += " registry.npmjs.org conda.anaconda.org"
    site = Site(certificate=authority.issue_cert(*hosts.split()))
    site.pages = Pages()
    yield site
    site.close()


@pytest.fixture(scope="module")
def box(sandbox_home, tmp_path_factory, services, authority):
    """Every connection goes to a proxy on the loopback interface, which leads to the mock."""
    folder, proxy = tmp_path_factory.mktemp("presets"), Proxy(services.port)
    (folder / "project").mkdir()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    environ = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environ |= {"SSL_CERT_FILE": str(folder / "ca.pem"), "all_proxy": f"http://127.0.0.1:{proxy.port}"}
    kernel = Kernel(manager_for({"allow_hosts": PRESETS[1:]}), folder / "project", env=environ)
    yield kernel
    kernel.stop()
    proxy.close()


def shell(box, command):
    return box.run(f"import subprocess\nprint(subprocess.getoutput({f'cd /tmp && {command}'!r}))")


def changes(services):
    return {f"{each.method} {each.path}" for each in services.requests if each.method not in ("GET", "HEAD")}


@pytest.mark.slow
def test_git_clones_and_cannot_push(box, services, tmp_path):
    git = "git -c user.name=a -c user.email=a@example.org"
    commit = f"echo 42 > answer && git add . && {git} commit -qm one"
    subprocess.run(f"git init -q && {commit}", shell=True, cwd=tmp_path, check=True)

    def serve(request):
        name = request.path.rpartition("git-")[2]
        argv, start = ["git", name, "--stateless-rpc", tmp_path], b""
        if request.command == "GET":
            argv.append("--advertise-refs")
            start = b"%04x# service=git-%s\n0000" % (len(name) + 19, name.encode())
        kind = f"application/x-git-{name}-{'advertisement' if start else 'result'}"
        request.reply(start + subprocess.check_output(argv, input=request.body), Content_Type=kind)

    services.requests.clear()
    services.pages |= {
        f"/a/b.git/{end}": serve for end in ("info/refs", "git-upload-pack", "git-receive-pack")
    }
    cloned = shell(box, "git clone -q https://github.com/a/b.git && cat b/answer")
    assert (cloned.stdout, cloned.stderr) == ("42\n", "")
    pushed = shell(box, f"cd b && {git} commit -qm two --allow-empty && git push origin HEAD:other")
    assert "403" in pushed.stdout and "only @github (downloads) is allowed" in pushed.stderr
    assert changes(services) == {"POST /a/b.git/git-upload-pack"}


@pytest.mark.slow
def test_npm_installs_and_cannot_publish(box, services):
    package = {"name": "@a/b", "version": "1.0.0"}
    data = archive("w:gz", {"package/package.json": json.dumps(package), "package/answer": "42"})
    dist = {
        "tarball": "https://registry.npmjs.org/@a/b/-/b-1.0.0.tgz",
        "shasum": hashlib.sha1(data).hexdigest(),
    }
    versions = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package | {"dist": dist}}}
    services.requests.clear()
    services.pages |= {
        "/@a%2fb": as_json(package | versions),
        "/@a/b/-/b-1.0.0.tgz": lambda request: request.reply(data),
        "/-/npm/v1/security/advisories/bulk": as_json({}),
    }
    installed = shell(
        box, "mkdir n && cd n && npm init -y && npm install @a/b && cat node_modules/@a/b/answer"
    )
    assert installed.stdout.endswith("42\n") and "Blocked" not in installed.stderr
    published = shell(box, "cd n && npm publish --//registry.npmjs.org/:_authToken=x")
    assert "403" in published.stdout and "Blocked PUT registry.npmjs.org" in published.stderr
    assert changes(services) == {"POST /-/npm/v1/security/advisories/bulk"}


@pytest.mark.slow
def test_micromamba_installs(box, services):
    index = {
        "name": "tiny",
        "version": "1",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    data = archive("w:bz2", {"info/index.json": json.dumps(index), "info/files": "answer\n", "answer": "42"})
    record = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    listing = zstd.compress(json.dumps({"packages": {"tiny-1-0.tar.bz2": record}}).encode())
    services.pages |= {
        "/conda-forge/noarch/repodata.json.zst": lambda request: request.reply(listing),
        "/conda-forge/noarch/tiny-1-0.tar.bz2": lambda request: request.reply(data),
    }
    result = shell(box, "micromamba create -y --no-rc -p /tmp/c -c conda-forge tiny && cat c/answer")
    assert result.stdout.endswith("42\n") and "Blocked" not in result.stderr, result.stdout


@pytest.mark.slow
def test_hugging_face_s_client_downloads_and_cannot_upload(box, services):
    commit, digest, body, size = "c" * 40, "d" * 64, b"weights", 7
    chunk = (
        2 * (b"\0" + size.to_bytes(3, "little")) + body
    )  # Xet's header for a chunk that is not compressed.
    term = {"hash": digest, "unpacked_length": size, "range": {"start": 0, "end": 1}}
    source = {"url": "https://transfer.xethub.hf.co/chunk", "url_range": {"start": 0, "end": len(chunk) - 1}}
    plan = {"offset_into_first_range": 0, "terms": [term], "fetch_info": {digest: [term | source]}}
    xet = {"X_Xet_Hash": digest, "X_Xet_Refresh_Route": "https://huggingface.co/token"}
    token = {"casUrl": "https://cas-server.xethub.hf.co", "accessToken": "t", "exp": 2**32}
    token_headers = dict(
        zip(("X_Xet_Cas_Url", "X_Xet_Access_Token", "X_Xet_Token_Expiration"), token.values(), strict=True)
    )

    def resolve(**more):
        linked = {"X_Repo_Commit": commit, "X_Linked_Etag": digest + str(len(more)), "X_Linked_Size": size}
        return lambda r: r.reply(b"", 302, Location="https://us.aws.cdn.hf.co/file", **linked, **more)

    def reconstruct(request):
        is_first = request.headers.get("Range", "bytes=0-").startswith("bytes=0-")
        as_json(plan)(request) if is_first else request.reply(b"", 416)

    services.requests.clear()
    services.pages |= {
        "/a/b/resolve/main/plain.bin": resolve(),
        "/a/b/resolve/main/xet.bin": resolve(**xet),
        "/file": lambda request: request.reply(body),
        "/token": lambda request: request.reply(json.dumps(token).encode(), **token_headers),
        f"/api/models/a/b/xet-read-token/{commit}": lambda request: services.pages["/token"](request),
        f"/v1/reconstructions/{digest}": reconstruct,
        "/chunk": lambda request: request.reply(chunk, 206),
        "/api/models/a/b/paths-info/main": as_json([{"type": "file", "path": "x", "size": 7, "oid": "0"}]),
    }
    result = box.run(
        "import huggingface_hub as hub\n"
        "print([open(hub.hf_hub_download('a/b', name)).read() for name in ('plain.bin', 'xet.bin')])\n"
        "print(hub.get_paths_info('a/b', 'x')[0].size)"
    )
    assert result.stdout == "['weights', 'weights']\n7\n", result.reply
    assert "Blocked" not in result.stderr and "/chunk" in {each.path for each in services.requests}
    result = box.run("hub.upload_file(path_or_fileobj=b'data', path_in_repo='x', repo_id='a/b', token='t')")
    assert result.error and "only @huggingface (downloads) is allowed" in result.stderr
    assert changes(services) == {"POST /api/models/a/b/paths-info/main"}
