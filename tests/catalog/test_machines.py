import pytest

from gpufleet.catalog.bandwidth import is_amd
from gpufleet.catalog.machines import find, fits, machine_types, matching, with_local_disks
from gpufleet.catalog.requirements import COMPUTE_CAPABILITY
from gpufleet.errors import GpufleetError
from gpufleet.spec.machine import MachineType
from gpufleet.spec.resources import Resources
from gpufleet.spec.traits import CLOUDS

BLACKWELL_PORTS = "mlx5_5:1,mlx5_6:1,mlx5_7:1,mlx5_8:1,mlx5_9:1,mlx5_10:1,mlx5_11:1,mlx5_12:1"


def names(cloud, infiniband=False, location=None, **resources):
    found = matching(cloud, Resources(**resources), infiniband=infiniband, location=location)
    return [machine.name for machine in found]


@pytest.mark.parametrize(
    ("cloud", "name"),
    [
        ("crusoe", "h100-80gb-sxm-ib.8x"),
        ("nebius", "gpu-h100-sxm/8gpu-128vcpu-1600gb"),
        ("yandex", "gpu-standard-v3i/8-180-1440"),
    ],
)
def test_one_request_gets_an_infiniband_type_on_every_cloud(cloud, name):
    assert names(cloud, infiniband=True, gpu="h100:8") == [name]
    assert find(cloud, name.upper()).nics == 8


@pytest.mark.parametrize("cloud", CLOUDS)
def test_types_are_distinct_and_described_in_full(cloud):
    machines = machine_types(cloud)
    assert len({machine.name for machine in machines}) == len(machines)
    for machine in machines:
        assert (machine.gpu in COMPUTE_CAPABILITY or is_amd(machine.gpu)) == bool(machine.gpus)
        assert machine.gpus == (4 if machine.rack_nodes else 8) or not (
            machine.nics or machine.fabrics or machine.nccl_env
        )
        assert set(machine.fabrics.values()) <= set(machine.locations)


@pytest.mark.parametrize(
    ("family", "ports"),
    [
        ("a100-80gb-sxm-ib", "^mlx5_0:1"),
        ("h100-80gb-sxm-ib", "^mlx5_0:1"),
        ("h200-141gb-sxm-ib", "^mlx5_0:1"),
        ("b200-180gb-sxm-ib", BLACKWELL_PORTS),
        ("b300-288gb-sxm-ib", BLACKWELL_PORTS),
    ],
)
def test_crusoe_nccl_settings(family, ports):
    assert find("crusoe", f"{family}.8x").nccl_env == {
        "NCCL_TOPO_FILE": f"/etc/crusoe/nccl_topo/{family}-cloud-hypervisor.xml",
        "NCCL_IB_MERGE_VFS": "0",
        "NCCL_IB_HCA": ports,
    }


def test_cheapest_first_and_unknown_prices_last():
    assert [name.split("-")[0] for name in names("crusoe", gpu="100GB..")] == ["h200", "b300", "b200"]


@pytest.mark.parametrize("gpu", [{}, {"gpu": None}, {"gpu": 0}, {"gpu": "0.."}, {"gpu": "H100:0"}])
@pytest.mark.parametrize("infiniband", [False, True])
def test_a_request_that_names_no_gpu_gets_none(gpu, infiniband):
    found = matching("crusoe", Resources(cpu="16..", **gpu), infiniband=infiniband)
    assert found[0].name == "c1a.16x"
    assert not any(machine.gpus for machine in found)


@pytest.mark.parametrize("gpu", ["1..", "..4", "nvidia", "24GB..:0.."])
def test_a_request_for_gpus_never_gets_a_cheaper_cpu_type(gpu):
    assert names("crusoe", gpu=gpu)[0] == "l40s-48gb.1x"


def test_a_described_type_names_its_gpus_or_has_none():
    assert MachineType(name="c2a.8x", gpus=0).gpu_summary == "no GPU"
    with pytest.raises(ValueError, match="needs `gpu`"):
        MachineType(name="gb300.4x", gpus=4)
    with pytest.raises(ValueError, match="set `nics` to 0"):
        MachineType(name="c2a.8x", gpus=0, nics=8)


def test_a_type_from_an_older_state_gets_the_catalogs_local_disks():
    stored = {"name": "h100-80gb-sxm-ib.8x", "gpu": "H100", "gpus": 8}
    assert with_local_disks("crusoe", MachineType(**stored)).local_disks == 8
    assert with_local_disks("crusoe", MachineType(**stored, local_disks=2)).local_disks == 2


def test_spot_prices_rank_a_request_for_spot():
    assert names("yandex", gpu="L4,V100:1", memory="96GB..")[0] == "standard-v3-t4i/1-32-128"
    assert names("yandex", gpu="L4,V100:1", memory="96GB..", interruptible=True)[0] == "gpu-standard-v1/1-8-96"


def test_several_nodes_never_fall_back_to_a_cheaper_type_without_infiniband():
    assert names("crusoe", gpu="A100:8") == ["a100-80gb.8x", "a100-80gb-sxm-ib.8x"]
    assert names("crusoe", infiniband=True, gpu="A100:8") == ["a100-80gb-sxm-ib.8x"]


def test_several_nodes_of_a_gpu_that_has_no_fabric_still_match():
    assert names("crusoe", infiniband=True, gpu="L40S:2") == ["l40s-48gb.2x"]


def test_a_location_narrows_the_choice_unless_it_is_new():
    assert names("nebius", location="me-west1", gpu="B200:8") == ["gpu-b200-sxm-a/8gpu-160vcpu-1792gb"]
    assert len(names("nebius", location="ap-south9", gpu="B200:8")) == 2


@pytest.mark.parametrize(
    ("resources", "fitting"),
    [
        ({"gpu": "nvidia:H100:80GB:8", "cpu": "x86:176", "memory": "960GB", "shm_size": "64GB"}, True),
        ({"gpu": {"total_memory": "640GB", "compute_capability": "9.0"}}, True),
        ({"gpu": None}, True),
        ({"gpu": {"total_memory": "641GB.."}}, False),
        ({"gpu": {"compute_capability": "10.0"}}, False),
        ({"gpu": "..4"}, False),
        ({"gpu": 0}, False),
        ({"cpu": "arm"}, False),
        ({"cpu": "177.."}, False),
        ({"memory": "1TB.."}, False),
        ({"shm_size": "1TB"}, False),
    ],
)
def test_every_constraint_counts(resources, fitting):
    assert fits(find("crusoe", "h100-80gb-sxm-ib.8x"), Resources(**resources)) is fitting


def test_a_type_that_the_user_describes_is_held_only_to_the_figures_given():
    machine = MachineType(name="gb300.4x", gpu="GB300", gpus=4)
    assert fits(machine, Resources(gpu="gb300:4", cpu="64.."))
    assert not fits(machine, Resources(gpu="GB300:8"))


@pytest.mark.parametrize(
    ("request_", "gpus"),
    [
        ({"gpu": "180GB.."}, {"B200", "B300"}),
        ({"gpu": "nvidia:180GB.."}, {"B200", "B300"}),
        ({"gpu": "amd"}, {"MI300X", "MI355X"}),
        ({"gpu": "mi300x,GB200"}, {"MI300X", "GB200"}),
        ({"gpu": "1..", "cpu": "arm"}, {"GB200"}),
        ({"gpu": {"name": ["MI300X", "H100"], "compute_capability": "8.0"}}, {"H100"}),
    ],
)
def test_amd_and_arm_types_are_chosen_only_when_asked_for(request_, gpus):
    assert {find("crusoe", name).gpu for name in names("crusoe", **request_)} == gpus


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({"gpu": "A100:80"}, ["gpu count 80", "did you mean A100:80GB?"]),
        ({"gpu": "H100x8"}, ["did you mean H100:8?"]),
        ({"gpu": "A100-80GB"}, ["did you mean A100:80GB?"]),
        ({"gpu": "H10:8"}, ["did you mean H100", "Nearest: h100-80gb-sxm-ib.8x"]),
        ({"gpu": {"name": "A100,H100"}}, ["did you mean a list, [A100,H100]?"]),
        ({"gpu": "T4"}, ["T4 is sold by yandex"]),
        ({"gpu": "intel"}, ["gpu vendor intel", "NVIDIA's GPUs on every cloud"]),
        ({"gpu": "L40S:7"}, ["gpu count 7", "Nearest: l40s-48gb.8x (8 x L40S 48GB"]),
        ({"gpu": "H100:32"}, ["set `nodes`"]),
        ({"gpu": "H100", "memory": "64GB"}, ["memory 64GB", "write 64GB.."]),
        ({"gpu": "H200", "location": "us-east1-a"}, ["location us-east1-a", "sold in eu-iceland1-a"]),
        ({"cpu": "200.."}, ["names no GPU, so only CPU types", "Nearest: c1a.176x (176 CPUs, 704GB"]),
        ({"gpu": "1..", "cpu": 2}, ["a gpu of 0 asks for CPU types"]),
        ({"gpu": 0, "cpu": 6}, ["cannot be met. A single value is exact: write 6.."]),
        ({"interruptible": True}, ["spot", "nebius or yandex"]),
    ],
)
def test_no_fit_names_the_constraint_and_what_would_work(request_, said):
    with pytest.raises(GpufleetError) as caught:
        names("crusoe", **request_)
    assert [words for words in said if words not in str(caught.value)] == []


def test_unknown_names_get_suggestions():
    with pytest.raises(GpufleetError, match=r"did you mean h100-80gb-sxm-ib\.8x"):
        find("crusoe", "h100-80gb-sxm.8x")
    with pytest.raises(GpufleetError, match="gpu-h200-sxm/8gpu"):
        find("nebius", "gpu-h200-sxm")
    with pytest.raises(GpufleetError, match="crusoe, nebius, yandex"):
        machine_types("aws")


def test_a_described_type_takes_units_and_keeps_its_settings_to_one_line():
    described = {"name": "gb300.4x", "gpu": "GB300", "gpus": 4.0, "memory_gb": "1TB", "nccl_env": {"NCCL_IB_SL": 1.0}}
    machine = MachineType.model_validate(described)
    assert (machine.memory_gb, machine.nccl_env) == (1024, {"NCCL_IB_SL": "1"})
    with pytest.raises(ValueError, match="one line"):
        MachineType.model_validate(described | {"nccl_env": {"NCCL_IB_SL": "1\nNCCL_IB_DISABLE=1"}})
