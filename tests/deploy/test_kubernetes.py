"""The pod that deploy/kubernetes describes: judged by a real API server, and run in namespaces."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import pytest
import requests
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kubespawner import KubeSpawner
from traitlets.config import Config

from kernel_provisioner.policy.settings import parse_settings
from kernel_provisioner.supervisor.process import _RELEASE_PATIENCE
from tests.deploy.namespaces import Namespaces, terminate
from tests.deploy.web import Api, free_port
from tests.kernels import PATIENCE, ROOT, eventually

FOLDER = ROOT / "deploy/kubernetes"
PROGRAMS = ROOT / "build/kubernetes/bin"  # From conda-forge, by `make test-deploy`.

pytestmark = pytest.mark.timeout(600)


def spawner_settings(values):
    """What the chart's Hub makes of these values. A value that is not known here fails the test."""
    user, storage = dict(values["singleuser"]), dict(values["singleuser"]["storage"])
    work = user.pop("storage") and storage.pop("dynamic")["volumeNameTemplate"]
    memory, cpu = user.pop("memory"), user.pop("cpu")
    settings = {
        "image": "{name}:{tag}".format(**user.pop("image")),
        "uid": user.pop("uid"),
        "fs_gid": user.pop("fsGid"),
        "cmd": user.pop("cmd"),
        "environment": user.pop("extraEnv"),
        "extra_pod_config": user.pop("extraPodConfig"),
        "init_containers": user.pop("initContainers"),
        **{f"mem_{kind}": size for kind, size in memory.items()},
        **{f"cpu_{kind}": count for kind, count in cpu.items()},
        "volumes": [
            {"name": work, "persistentVolumeClaim": {"claimName": "{pvc_name}"}},
            *storage.pop("extraVolumes"),
        ],
        "volume_mounts": [
            {"name": work, "mountPath": storage.pop("homeMountPath")},
            *storage.pop("extraVolumeMounts"),
        ],
    }
    assert not user and not storage
    return settings | values["hub"]["config"]["KubeSpawner"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """etcd and kube-apiserver on loopback, with no node. Gives ``post(route, object)``."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    port, client, peer = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(*form, serialization.NoEncryption())
    (folder / "accounts.pem").write_bytes(key)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    server = f"""kube-apiserver --etcd-servers={client} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=127.9.0.0/24
        --tls-cert-file=tls.pem --tls-private-key-file=tls.pem --token-auth-file=tokens --allow-privileged
        --service-account-key-file=accounts.pem --service-account-signing-key-file=accounts.pem
        --service-account-issuer=https://127.0.0.1:{port} --disable-admission-plugins=ServiceAccount"""
    with ExitStack() as stack:
        log, session = (
            stack.enter_context((folder / "log").open("w")),
            stack.enter_context(requests.Session()),
        )
        session.trust_env, session.verify = False, str(folder / "ca.pem")
        session.headers["Authorization"] = f"Bearer {token}"
        for name, *options in (etcd.split(), server.split()):
            process = subprocess.Popen(
                [PROGRAMS / name, *options], cwd=folder, env={}, stdout=log, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.kill)

        def ready():
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            try:
                return session.get(f"https://127.0.0.1:{port}/readyz", timeout=PATIENCE).ok
            except requests.ConnectionError:
                return False

        eventually(ready, PATIENCE * 3)
        url = f"https://127.0.0.1:{port}/api/v1/%s?fieldValidation=Strict"
        yield lambda route, body: session.post(url % route, json=body, timeout=PATIENCE)


@pytest.fixture(scope="module")
def pod():
    """From the real spawner, which needs no cluster for this."""

    async def make():
        settings = spawner_settings(yaml.safe_load((FOLDER / "values.yaml").read_text()))
        spawner = KubeSpawner(config=Config(KubeSpawner=settings), _mock=True)
        async with spawner.api.api_client as client:
            return client.sanitize_for_serialization(await spawner.get_pod_manifest())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kubespawner.spawner.load_config", lambda **_: None)  # Not this machine's own cluster.
        return asyncio.run(make())


def test_the_api_server_takes_the_pod_and_only_the_sidecar_is_privileged(cluster, pod):
    for level in ("privileged", "restricted"):
        metadata = {"name": level, "labels": {"pod-security.kubernetes.io/enforce": level}}
        assert cluster("namespaces", {"metadata": metadata}).ok
    made = cluster("namespaces/privileged/pods", pod)
    assert made.status_code == 201 and "Warning" not in made.headers, made.text

    refused = cluster("namespaces/restricted/pods", pod)
    assert refused.status_code == 403 and 'privileged (container "sandbox"' in refused.json()["message"]
    alone = cluster("namespaces/restricted/pods", pod | {"spec": pod["spec"] | {"initContainers": []}})
    assert alone.status_code == 201, alone.text


def test_the_containers_share_only_a_socket_and_the_work_volume(pod):
    (user,), (sidecar,) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    own, others = (
        {each["name"]: each["mountPath"] for each in one["volumeMounts"]} for one in (user, sidecar)
    )
    assert own.keys() == {"work", "sandbox-socket"} and own.items() <= others.items()
    assert user["image"] == sidecar["image"]
    assert not {"shareProcessNamespace", "hostPID", "hostNetwork", "hostIPC"} & pod["spec"].keys()


def test_grace_culling_and_quotas_fit_together(pod):
    values = yaml.safe_load((FOLDER / "values.yaml").read_text())
    config = tomllib.loads((FOLDER / "sandbox.toml").read_text())
    del config["ceilings"]["project"]  # It is a ceiling only, and no setting.
    defaults, ceilings = (parse_settings(config[name], name) for name in ("defaults", "ceilings"))
    kernels = config["service"]["max_kernels"]
    memory = parse_settings({"memory": config["service"]["max_memory"]}, "service")["memory"]

    def size(quantity):
        return int(quantity.removesuffix("Gi")) << 30

    # The Jupyter server gives its kernels time to exit, and only then is the sidecar told to stop.
    grace = values["hub"]["config"]["KubeSpawner"]["delete_grace_period"]
    assert grace == pod["spec"]["terminationGracePeriodSeconds"] >= 2 * _RELEASE_PATIENCE + 10
    assert values["cull"]["timeout"] > ceilings["lifetime"]

    limits = pod["spec"]["initContainers"][0]["resources"]["limits"]
    assert kernels * defaults["memory"] <= memory < size(limits["memory"]) and ceilings["memory"] <= memory
    (state,) = [each["emptyDir"] for each in pod["spec"]["volumes"] if each["name"] == "sandbox-state"]
    # A default of the last three is also its ceiling.
    stored = ("disk", "checkpoint_max_size", "undo_max_size", "audit_max_size")
    assert kernels * sum((defaults | ceilings)[name] for name in stored) < size(state["sizeLimit"]) * 0.9


@pytest.fixture
def containers(pod, tmp_path):
    """Each of the pod's containers with its own mounts, as the image and the kubelet would leave them."""
    (user,), (sidecar,) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    for volume in pod["spec"]["volumes"]:
        (tmp_path / volume["name"]).mkdir()
        os.chown(tmp_path / volume["name"], 0, pod["spec"]["securityContext"]["fsGroup"])
        (tmp_path / volume["name"]).chmod(0o2777 if "emptyDir" in volume else 0o2775)
    config = (FOLDER / "sandbox.toml").read_text().replace("/opt/jupyter-sandbox", sys.prefix)
    config = config.replace("[defaults]", '[defaults]\npreload = "off"')
    (tmp_path / "sandbox-config/sandbox.toml").write_text(config)
    accounts = (FOLDER / "Dockerfile").read_text().partition("RUN useradd")[2].partition("\nUSER")[0]
    vacate = "sed -i '/^[^:]*:x:1000:/d' /etc/passwd; mkdir -p /etc/jupyter"

    def start(container, **options):
        mounts = [
            (tmp_path / each["name"] / each.get("subPath", ""), each["mountPath"], each.get("readOnly"))
            for each in container["volumeMounts"]
        ]
        log = tmp_path / f"{container['name']}.log"
        started = Namespaces(log, mounts=mounts, prepare=f"{vacate}; useradd{accounts}", **options)
        stack.callback(started.close)
        return started

    with ExitStack() as stack:
        service = start(sidecar, argv=sidecar["command"])
        stack.callback(terminate, service.process)
        service.wait_for("Listening on")
        assert service.run(*sidecar["startupProbe"]["exec"]["command"]).returncode == 0
        yield start(user), service


def serve(pod, own, *changes):
    """Start the user's server with the pod's options, in which each pair of ``changes`` replaces a text."""
    (container,) = pod["spec"]["containers"]
    environ = {each["name"]: each["value"] for each in container["env"] if "HUB" not in each["name"]}
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}/", secrets.token_hex(16))
    options = [*container["args"][1:], "--ip=127.0.0.1", f"--port={port}", "--ServerApp.root_dir=work"]
    for old, new in changes:
        assert old in options
        options = [*(each for each in options if each != old), *new.split()]
    server = own.start(
        "jupyter-server", *options, user="jovyan", environ=environ | {"JUPYTER_TOKEN": api.token}
    )
    own.wait_for("is running at", server)
    eventually(api.answers)
    return api, environ


def test_an_idle_kernel_gives_its_quota_back_although_the_panel_watches_it(pod, containers, tmp_path):
    config = tmp_path / "sandbox-config/sandbox.toml"
    config.write_text(config.read_text().replace("max_kernels = 4", "max_kernels = 1"))
    culling = "--MappingKernelManager.cull_idle_timeout="
    api, _ = serve(
        pod, containers[0], (f"{culling}7200", f"{culling}2 --MappingKernelManager.cull_interval=1")
    )
    kernel = api.ask("POST", "api/kernels", path="")["id"]

    def is_culled():
        api.call("GET", f"jupyter-sandbox/v1/kernels/{kernel}")
        return not api.ask("GET", "api/kernels")

    eventually(is_culled)
    assert api.ask("GET", f"jupyter-sandbox/v1/logs/{kernel}/verify")["status"] == "intact"
    assert api.call("POST", "api/kernels", path="").status_code == 201


def test_a_kernel_runs_across_the_containers(pod, containers, tmp_path):
    own, service = containers
    api, environ = serve(pod, own)
    kernel = api.ask("POST", "api/kernels", path="")["id"]
    code = "import os; open('made.txt', 'w').write('hi'); print(os.uname().nodename, os.getcwd())"
    assert api.run(kernel, code) == "sandbox /home/jovyan/work\n"
    assert (tmp_path / "work/made.txt").stat().st_uid == 1000
    assert "runsc" in service.output("sh", "-c", "cat /proc/[0-9]*/cmdline; :")
    assert "runsc" not in own.output("sh", "-c", "cat /proc/[0-9]*/cmdline; :")
    assert own.run("ls", "/var/lib/jupyter-sandbox").returncode

    panel = "jupyter-sandbox/v1"
    status = api.ask("GET", f"{panel}/kernels/{kernel}")["status"]
    assert (status["isolation"], status["memory_limit"], status["weaker"]) == ("gvisor", 1 << 30, [])
    assert api.ask("GET", f"{panel}/logs/{kernel}/verify")["status"] == "intact"
    api.ask("POST", f"{panel}/logs/{kernel}/undo", cell=1)
    assert not (tmp_path / "work/made.txt").exists()

    def command(*argv):
        return own.output(*argv, user="jovyan", environ=environ)

    notebook = ROOT / "examples/pipeline/report.ipynb"
    command("cp", notebook.with_name("sales.csv"), "work")
    command("papermill", notebook, "out.ipynb", "--cwd", "work")
    assert json.loads(command("jupyter-sandbox", "audit", "verify", "out.ipynb", "--json"))["ok"]

    # As the pod's deletion ends the sidecar, which is the first process of its namespace.
    assert terminate(service.process) == 0, service.log.read_text()
    (log,) = (tmp_path / "sandbox-state").rglob(f"{kernel}.jsonl")
    last = log.read_text().splitlines()[-1]
    assert json.loads(last)["event"] == "end" and last in service.log.read_text()
    assert "does not answer" in api.call("POST", "api/kernels", path="").text + own.log.read_text()
