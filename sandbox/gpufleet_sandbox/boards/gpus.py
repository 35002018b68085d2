"""The performance of each GPU model. test_calibration.py lists the published runs that it is fitted to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    """Each bandwidth is the bus bandwidth, in GB/s, that very large messages approach."""

    product: str
    memory_mib: int
    ring: float
    """With the Ring algorithm, inside one node."""
    all_reduce: float
    """With NCCL's default algorithm, inside one node. It beats Ring where NVSwitch does the reduction."""
    alltoall: float
    two_nodes: float
    """all_reduce with NCCL's default algorithm on two nodes, when the network is not the bottleneck."""
    ring_across_nodes: float = 0.95
    """The efficiency of a ring that saturates both NVLink and the NICs."""
    nvlinks: int = 0
    nvlink_gbytes: float = 0
    pcie_generation: int = 4
    supports_nvlink_bridges: bool = False
    """A PCIe card that has NVLinks, all inactive because no bridges are fitted."""
    rack: float = 0
    """all_reduce over nodes of one NVLink domain."""

    @property
    def amd(self) -> bool:
        """Its `nvlinks` are then XGMI links, one to each other GPU."""
        return self.product.startswith("AMD")

    @property
    def sums_in_switch(self) -> bool:
        return self.all_reduce > 1.1 * self.ring

    @property
    def ampere_or_later(self) -> bool:
        return self.pcie_generation >= 4

    @property
    def has_mig(self) -> bool:
        return self.nvlinks >= 12 or self.supports_nvlink_bridges

    @property
    def blackwell(self) -> bool:
        return self.nvlink_gbytes > 50

    def link_generation(self, *, busy: bool) -> int:
        """Return the current PCIe generation. Smaller cards drop to the first while idle."""
        return self.pcie_generation if busy or self.nvlinks or self.supports_nvlink_bridges else 1


_MODELS = {
    "V100": GpuModel("Tesla V100-SXM2-32GB", 32768, 130, 130, 45, 85, 0.97, 6, 25.781, 3),
    "A100": GpuModel("NVIDIA A100-SXM4-80GB", 81920, 233, 236, 227, 191, 0.97, 12, 25),
    "A100-PCIE-40GB": GpuModel("NVIDIA A100-PCIE-40GB", 40960, 20, 20, 16, 20, supports_nvlink_bridges=True),
    "A100-PCIE-80GB": GpuModel("NVIDIA A100 80GB PCIe", 81920, 20, 20, 16, 20, supports_nvlink_bridges=True),
    "H100": GpuModel("NVIDIA H100 80GB HBM3", 81559, 368, 484, 348, 476, 0.90, 18, 26.562, 5),
    "H200": GpuModel("NVIDIA H200", 143771, 366, 482, 348, 476, 0.93, 18, 26.562, 5),
    "B200": GpuModel("NVIDIA B200", 183359, 688, 845, 650, 714, 0.96, 18, 53.125, 5),
    "B300": GpuModel("NVIDIA B300 SXM6 AC", 275040, 720, 845, 650, 830, 0.96, 18, 53.125, 6),
    "GB200": GpuModel("NVIDIA GB200", 189471, 688, 700, 650, 700, 0.96, 18, 53.125, 5, rack=855),
    "GB300": GpuModel("NVIDIA GB300", 284208, 688, 700, 650, 700, 0.96, 18, 53.125, 6, rack=950),
    "MI300X": GpuModel("AMD Instinct MI300X", 196592, 320, 320, 290, 362, 0.97, 7, 0, 5),
    "MI355X": GpuModel("AMD Instinct MI355X", 294896, 372, 372, 340, 386, 0.99, 7, 0, 5),
    "T4": GpuModel("Tesla T4", 15360, 7, 7, 6, 7, pcie_generation=3),
}


def gpu_model(name: str) -> GpuModel:
    """Look up a GPU model. One without an entry is treated as a 48 GB PCIe card."""
    return _MODELS.get(name.upper()) or GpuModel(f"NVIDIA {name}", 46068, 20, 20, 16, 20)


@dataclass(frozen=True)
class GpuSpeeds:
    """What one healthy GPU gets by itself."""

    tflops: float
    memory_gbytes: float
    watts: int


# Products: huggingface/gpu-fryer (H100), thonking.ai (A100) and NVIDIA's forum (T4). The later GPUs and the A100 cards
# have their best shape in stas00/ml-engineering times H100's share of its own, 0.92. For V100 and other cards, H100's
# share of its rating is assumed. Memory: the measurements and floors in DCGM's nvvs/diag-skus.yaml.in. GB300 and
# AMD's memory are assumed. MI355X's products are Crusoe's.
_SPEEDS = {
    "Tesla V100-SXM2-32GB": GpuSpeeds(92, 810, 300),
    "NVIDIA A100-SXM4-80GB": GpuSpeeds(257, 1564, 400),
    "NVIDIA A100-PCIE-40GB": GpuSpeeds(233, 1293, 250),
    "NVIDIA A100 80GB PCIe": GpuSpeeds(233, 1495, 300),
    "NVIDIA H100 80GB HBM3": GpuSpeeds(730, 2540, 700),
    "NVIDIA H200": GpuSpeeds(730, 3110, 700),
    "NVIDIA B200": GpuSpeeds(1605, 5430, 1000),
    "NVIDIA B300 SXM6 AC": GpuSpeeds(1627, 6164, 1000),
    "NVIDIA GB200": GpuSpeeds(1676, 3470, 1200),
    "NVIDIA GB300": GpuSpeeds(1676, 6164, 1400),
    "AMD Instinct MI300X": GpuSpeeds(615, 3900, 750),
    "AMD Instinct MI355X": GpuSpeeds(1380, 5900, 1400),
    "Tesla T4": GpuSpeeds(24, 244, 70),
}
# By PCIe generation, from nvbandwidth and bandwidthTest on P100, A100 and H200. No figure is published for the sixth.
HOST_GBYTES = {3: 12.2, 4: 25.1, 5: 55.4, 6: 55.4}


def gpu_speeds(model: GpuModel) -> GpuSpeeds:
    """A card without an entry is as fast as an L40S."""
    return _SPEEDS.get(model.product) or GpuSpeeds(267, 700, 350)
