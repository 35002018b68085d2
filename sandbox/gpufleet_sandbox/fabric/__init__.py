"""A seeded physical model of NVLink, NICs and switches. It is pure: no files, processes or clocks."""

from gpufleet_sandbox.fabric.amd_smi import amd_smi
from gpufleet_sandbox.fabric.host import Host, Node
from gpufleet_sandbox.fabric.model import Fabric
from gpufleet_sandbox.fabric.output import render
from gpufleet_sandbox.fabric.runs import Run, Settings, Test
from gpufleet_sandbox.fabric.smi import nvidia_smi

__all__ = ["Fabric", "Host", "Node", "Run", "Settings", "Test", "amd_smi", "nvidia_smi", "render"]
