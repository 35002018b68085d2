"""What the stack file alone can get wrong, and what a cluster exports."""

import stat
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from dstack._internal.core.backends.kubernetes.models import KubernetesBackendFileConfigWithCreds
from dstack._internal.core.models.configurations import parse_apply_configuration

from gpufleet.catalog.machines import find
from gpufleet.cli.export_kubernetes import export, obstacles
from gpufleet.errors import GpufleetError
from gpufleet.program.kubernetes.outputs import overall_validation
from gpufleet.program.stack import read_cluster
from gpufleet.program.support.args import ArgsError
from gpufleet.spec.sharing import Taint
from gpufleet.state.clusters import KubernetesDetails
from tests.kubernetes.clusters.harness import group, spec
from tests.support.stack import ROOT, cluster


def one(**fields):
    return spec("yandex", node_groups={"gpu": group(**fields)})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (spec("yandex", kind="k8s"), "clusters.train.kind: expected vm or kubernetes"),
        (cluster(node_groups={}), "add `kind: kubernetes`"),
        (cluster(kind="kubernetes"), "`nodes` and `resources` go in a group"),
        (spec("yandex", version="1.34.3"), "major and minor"),
        (spec("yandex", node_groups={"system": group()}), "own group of CPU nodes"),
        (spec("yandex", node_groups={"My GPUs": group()}), "such as 'my-gpus'"),
        (spec("yandex") | {"cloud": {"name": "yandex", "fabric": "a"}}, "node_groups.NAME.fabric"),
        (spec("crusoe", runtime={"install": "operator"}), "runtime.install"),
        (one(nodes="2.."), "both ends"),
        (one(lables={}), "node_groups.gpu.lables: unknown key. Did you mean labels?"),
        (one(labels={"node-role.kubernetes.io/gpu": "1"}), "reserved prefix"),
        (one(taints=["a=1", "a=2"]), "same key and effect"),
        (one(gpu="MI300X"), "node_groups.gpu"),
        (one(gpu="T4", sharing={"mig": "1g.10gb"}), "node_groups.gpu"),
        (one(gpu="T4", sharing={"time_slicing": 1}), "node_groups.gpu.sharing.time_slicing"),
    ],
)
def test_a_mistake_is_named(fields, words):
    with pytest.raises((GpufleetError, ArgsError)) as caught:
        read_cluster("train", fields)
    assert words in str(caught.value)


@pytest.mark.parametrize("typed", [1.3, "1.30", " V1.30 "])
def test_a_version_and_a_kind_are_read_as_they_were_meant(typed):
    assert read_cluster("train", spec("yandex", version=typed, kind=" Kubernetes")).version == "1.30"


@pytest.mark.parametrize("path", sorted((ROOT / "stacks").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_stack_file_is_valid(path):
    clusters = yaml.safe_load(path.read_text())["config"]["gpu-clusters:clusters"]
    assert [read_cluster(name, fields) for name, fields in clusters.items()]


def test_a_stack_of_vms_imports_nothing_of_managed_kubernetes():
    program = (
        "import sys, gpufleet.program.stack as stack, gpufleet.clouds.crusoe, gpufleet.provider.vm.node_set;"
        f"stack._load(stack.KINDS[stack._kind_of(stack.read_cluster('train', {cluster()}))].component);"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "gpufleet.program.vm.cluster" in modules
    managed = ("program.kubernetes", "provider.kubernetes", "spec.kubernetes", "clouds.kubernetes")
    assert all(find_spec(f"gpufleet.{name}") for name in managed)
    ours = {f"gpufleet.{name}" for name in managed}
    assert not {"pulumi_kubernetes", *ours} & set(modules)


def test_a_preview_of_slurm_imports_no_client():
    modules = ", ".join(f"gpufleet.provider.kubernetes.{name}" for name in ("node_group", "slurm_startup", "helm"))
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "asyncssh", "kubernetes_asyncio"} & set(loaded)


def verdict(word, *bad):
    return {"verdict": word, "bad_nodes": [*bad], "findings": [], "tested_nodes": [], "simulated": False}


@pytest.mark.parametrize(
    ("gpus", "groups", "overall"),
    [
        ("pass", ["skipped"], "skipped"),
        ("pass", ["skipped", "pass"], "pass"),
        ("pass", ["pass", "inconclusive"], "inconclusive"),
        ("fail", ["pass"], "fail"),
        ("inconclusive", ["fail"], "fail"),
    ],
)
def test_the_clusters_verdict_is_its_worst(gpus, groups, overall):
    assert overall_validation(verdict(gpus), [verdict(word) for word in groups])["verdict"] == overall


def test_each_check_is_its_worst_over_the_groups():
    def checked(**statuses):
        return verdict("pass") | {"checks": [{"name": name, "status": word} for name, word in statuses.items()]}

    groups = [checked(a="passed", b="failed"), verdict("skipped"), checked(a="not-run", b="not-run", c="passed")]
    assert (
        overall_validation(verdict("pass"), groups)["checks"] == checked(a="not-run", b="failed", c="passed")["checks"]
    )
    assert "checks" not in overall_validation(verdict("pass"), [verdict("pass")])


def target(open_ports=(32000,), taints=()):
    system = SimpleNamespace(plane_id="plane", nodes=[SimpleNamespace(public_ip="203.0.113.7")])
    gpu = SimpleNamespace(
        name="gpu",
        template=SimpleNamespace(machine=find("crusoe", "h100-80gb-sxm-ib.8x")),
        settings=SimpleNamespace(labels={}, taints=[Taint(key=key) for key in taints]),
    )
    return KubernetesDetails("token: secret\n", open_ports, system, [gpu])


def test_dstack_accepts_the_backend_and_the_fleet(tmp_path):
    printed = export("dstack-backend", "train", target(), tmp_path)
    backend = KubernetesBackendFileConfigWithCreds(**yaml.safe_load(printed)["projects"][0]["backends"][0])
    assert "secret" not in printed
    assert backend.kubeconfig.data == "token: secret\n"
    assert stat.S_IMODE(Path(backend.kubeconfig.filename).stat().st_mode) == 0o600
    (context,) = backend.contexts
    assert (context.name, context.proxy_jump.hostname, context.proxy_jump.port) == ("train", "203.0.113.7", 32000)

    fleet = parse_apply_configuration(yaml.safe_load(export("dstack", "train", target(), None)))
    assert (fleet.regions, fleet.resources.gpu.count.max, fleet.nodes.min) == (["train"], 8, 0)


def test_export_says_what_would_keep_dstack_out():
    assert obstacles("dstack", target(taints=["nvidia.com/gpu"])) == []
    closed, tainted = obstacles("dstack", target(open_ports=(), taints=["dedicated"]))
    assert "open_ports: [32000]" in closed
    assert "dedicated keeps it off gpu" in tainted
    with pytest.raises(GpufleetError, match="--key-dir"):
        export("kubeconfig", "train", target(), None)
    with pytest.raises(GpufleetError, match="take no SSH"):
        export("ansible", "train", target(), None)
