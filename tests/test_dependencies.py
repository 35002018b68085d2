"""The tests' own environment has every package, so it would hide one that a plain install lacks."""

import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ON_THE_NODES = {"torch"}


def installed_by(requirements, extras=("",)):
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in extras):
            yield canonicalize_name(wanted.name)
            yield from installed_by(requires(wanted.name) or (), ("", *wanted.extras))


def test_a_plain_install_brings_all_that_the_library_imports():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    installed, sources = set(installed_by(project["dependencies"])), packages_distributions()
    graph = grimp.build_graph("gpufleet", include_external_packages=True, cache_dir=None)
    imported = {name.partition(".")[0] for name in graph.modules} - {
        "gpufleet",
        *sys.stdlib_module_names,
        *ON_THE_NODES,
    }
    assert {name for name in imported if installed.isdisjoint(map(canonicalize_name, sources[name]))} == set()
