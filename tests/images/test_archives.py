"""The formats of archives, and the store that their images go to."""

import gzip
import io
import json
import os
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.images import catalog
from kernel_provisioner.images.oci.layers import zstd
from tests.images import samples
from tests.images.conftest import let_go
from tests.images.samples import docker_archive, file, layer, link, oci_archive, oci_blobs, pretend_python

LAYERS = [layer(*pretend_python("ipykernel")), layer(file("greeting", b"hello"))]
OTHER = [LAYERS[0], layer(file("greeting", b"other"))]


def oci(*images, nested=False):
    manifests = [manifest for manifest, _ in images]
    blobs = {name: content for _, each in images for name, content in each.items()}
    if nested:
        index = json.dumps({"manifests": [*manifests, {"digest": samples.digest(b"left out")}]}).encode()
        manifests, blobs = [{"digest": samples.digest(index)}], blobs | {samples.digest(index): index}
    return oci_archive(manifests, blobs)


def greeting(image):
    return Path(image.root, "greeting").read_bytes()


@pytest.mark.parametrize(
    "archive",
    [
        docker_archive(LAYERS, env=[]),
        gzip.compress(docker_archive(LAYERS, env=[])),
        oci(oci_blobs(LAYERS, env=[])),
        oci(oci_blobs(LAYERS, zstd.compress, env=[])),
        oci(oci_blobs(OTHER, architecture="s390x"), oci_blobs(LAYERS, env=[]), nested=True),
    ],
    ids=["docker", "compressed", "oci", "zstd", "platforms"],
)
def test_each_format_gives_the_same_image(load, archive):
    image = load(archive)
    assert (greeting(image), image.id) == (b"hello", samples.digest(samples.configuration(LAYERS, env=[])))


def saved(config, *members, layers=("0", "1")):
    manifest = json.dumps([{"Config": "config", "Layers": layers}]).encode()
    return layer(file("manifest.json", manifest), file("config", config), *members)


def test_a_layer_may_be_a_link_to_an_equal_one(load):
    config = samples.configuration([LAYERS[0]] * 2, env=[])
    assert load(saved(config, file("0", LAYERS[0]), link("1", "./0"))).prefix == "/usr/local"


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (LAYERS[0], "`docker export` gives only the files"),
        (docker_archive(LAYERS)[:3000], "damaged"),
        (b"", "damaged"),
        (docker_archive(LAYERS, architecture="s390x"), "it is for 'linux/s390x'"),
        (oci(oci_blobs(LAYERS), oci_blobs(OTHER)), "several images"),
        (saved(samples.configuration(LAYERS), *map(file, "01", OTHER)), "layer 2 does not match"),
        (saved(samples.configuration(LAYERS), file("0", LAYERS[0]), layers=["0"]), "not those that it lists"),
        (saved(b"[" * 5000), "cannot be read"),
        (gzip.compress(saved(b" " * (5 << 20)), 1), "larger than 4MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_named_and_leaves_nothing(load, state, archive, reason):
    with pytest.raises(SandboxError, match=rf"The image /.*0\.tar cannot be used\. .*{reason}"):
        load(archive)
    assert os.listdir(state / "images/unpacked") == ["lock"]


def test_a_manifest_cannot_name_a_file_of_the_host(load, tmp_path):
    (outside := tmp_path / "outside").write_bytes(LAYERS[0])
    config = samples.configuration(LAYERS[:1], env=[])
    for name in (str(outside), "../" * 20 + str(outside), "link"):
        with pytest.raises(SandboxError, match="It lacks"):
            load(saved(config, link("link", str(outside)), layers=[name]))


def test_a_pipe_or_a_missing_file_does_not_hang(state, tmp_path):
    os.mkfifo(tmp_path / "pipe.tar")
    for name, reason in (("pipe.tar", "not a file"), ("missing.tar", "No such file")):
        with pytest.raises(SandboxError, match=reason):
            catalog.load(str(tmp_path / name), {}, state)


values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "0", "config", "../0", "\0", "PATH=/", "=", "linux"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(["Config", "Layers", "Env", "User", "rootfs", "config", "os"]), values)
def test_any_value_in_the_json_gives_an_image_or_a_message(load, key, value):
    config = json.loads(samples.configuration(LAYERS[:1], env=[]))
    manifest = {"Config": "config", "Layers": ["0"]}
    (manifest if key in manifest else config if key in config else config["config"])[key] = value
    texts = {"manifest.json": [manifest], "config": config}
    with suppress(SandboxError):
        load(
            layer(
                *(file(name, json.dumps(each).encode()) for name, each in texts.items()), file("0", LAYERS[0])
            )
        )


def test_one_digest_is_unpacked_once(load):
    first = load(docker_archive(LAYERS, env=[]))
    assert load(oci(oci_blobs(LAYERS, env=[]))) == first  # With its stamps.


def test_a_changed_archive_is_another_image_and_gc_frees_the_old_one(state, tmp_path):
    path, steps = tmp_path / "image.tar", []
    path.write_bytes(docker_archive(LAYERS, env=[]))
    report = catalog.Report(steps.append, lambda done, total: steps.append(done == total))
    old = catalog.load(str(path), {}, state, report)
    assert catalog.load(str(path), {}, state, report) == old
    assert steps == [f"Reading {path}", True, "Unpacking the image", True]
    assert catalog.is_current(old, str(path), {}, state)

    path.write_bytes(gzip.compress(docker_archive(OTHER, env=[])))
    assert not catalog.is_current(old, str(path), {}, state)
    new = catalog.load(str(path), {}, state)
    assert (greeting(old), greeting(new)) == (b"hello", b"other")
    assert not catalog.is_current(old, str(path), {}, state)

    assert catalog.collect(state, everything=True) == []  # This process uses both.
    let_go()
    assert catalog.collect(state) == [old.id.removeprefix("sha256:")]
    assert not os.path.exists(old.root) and greeting(new) == b"other"

    (record,) = state.glob("images/sources/*.json")
    os.utime(record, (time.time() - 15 * 24 * 3600,) * 2)
    assert catalog.collect(state) == [new.id.removeprefix("sha256:")]
    assert greeting(catalog.load(str(path), {}, state)) == b"other"


def test_a_name_needs_an_engine_and_says_so(state):
    with pytest.raises(
        SandboxError, match=r"example:1 cannot be used\. No Docker engine answers.*DOCKER_HOST"
    ):
        catalog.load("example:1", {}, state)


def test_gc_frees_what_a_killed_unpacking_left(load, state):
    load(docker_archive(LAYERS, env=[]))
    (state / "images/unpacked/draft/image/root").mkdir(parents=True)
    assert catalog.collect(state) == []
    assert not (state / "images/unpacked/draft").exists()


def test_a_start_does_not_build_a_lost_image_from_what_its_folder_now_holds(state, tmp_path, monkeypatch):
    engine = Mock()
    engine.identify.side_effect = lambda name: "built" if engine.build.called else None
    engine.save.side_effect = lambda name: io.BytesIO(docker_archive(LAYERS, env=[])).read
    monkeypatch.setattr(catalog, "Engine", lambda variables: engine)
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM base\nCOPY . /src\nRUN /src/install\n")
    for source in ("@minimal", str(dockerfile)):
        catalog.load(source, {}, state)
    let_go()
    assert catalog.collect(state, everything=True)
    engine.build.reset_mock()  # The engine has been pruned too.

    with pytest.raises(SandboxError, match="setup --kernel"):
        catalog.load(str(dockerfile), {}, state)
    assert not engine.build.called
    assert greeting(catalog.load("@minimal", {}, state)) == b"hello"
    assert greeting(catalog.load(str(dockerfile), {}, state, catalog.Report())) == b"hello"


def many_manifests():
    manifest = json.dumps({"config": {"digest": "c"}, "layers": [{"digest": "x" * 200_000}]}).encode()
    index = json.dumps({"manifests": [{"digest": "m"}] * 250}).encode()
    config = samples.configuration([], architecture="s390x")
    return layer(file("index.json", index), file("blobs/m", manifest), file("blobs/c", config))


def many_paths():
    prefix = "/".join(["p" * 250] * 7)
    hook = file(f"{prefix}/lib/python3.12/site-packages/a.pth", b"a\n" * 30_000)
    return docker_archive([layer(*pretend_python(prefix=prefix), hook)], env=[f"PATH=/{prefix}/bin"])


@pytest.mark.parametrize(("make", "reason"), [(many_manifests, "s390x"), (many_paths, "no ipykernel")])
def test_a_small_archive_takes_little_memory(load, make, reason):
    archive = make()
    tracemalloc.start()
    try:
        with pytest.raises(SandboxError, match=reason):
            load(archive)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
