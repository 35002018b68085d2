"""How the checks of each GPU hold as runs vary, without the network's tests: python -m benchmarks.gpu_noise"""

import argparse
import asyncio
import random
from collections import Counter

from benchmarks.isolation.cases import BOARD
from benchmarks.isolation.launcher import ModelLauncher
from benchmarks.isolation.ours import HARDWARE
from gpufleet.health.checks.gpu_speed import CHECKS
from gpufleet.health.runner import validate
from gpufleet.spec.validation import ValidatorSettings
from gpufleet_sandbox.fabric import Fabric, Node
from gpufleet_sandbox.faults import parse_fault

CLUSTERS = {4: 300, 16: 30, 64: 6, 256: 1, 1024: 1}
"""How many of each size, at each spread, without a fault and again with one."""
SPREADS = (0.3, 3, 5)


def score(size: int, spread: float, seed: str, is_faulty: bool) -> tuple[dict[str, int], float]:
    """Returns what came of one cluster, and the seconds that its GPUs' tests took."""
    rng, names = random.Random(seed), [f"n{number}" for number in range(size)]
    node, gpu = rng.choice(names), rng.randrange(BOARD.gpus)
    faults = [f"noise,spread={spread}", *([f"slow-gpu:{node},gpu={gpu},loss=15"] if is_faulty else [])]
    # The id decides each GPU's own speed.
    fabric = Fabric([Node(name, BOARD, id=seed) for name in names], list(map(parse_fault, faults)), rng.getrandbits(32))
    launcher = ModelLauncher(fabric, names, toolset="pytorch")
    run = validate(launcher, HARDWARE, ValidatorSettings(), progress=lambda _: None, clock=launcher, checks=CHECKS)
    validation = asyncio.run(run).validation
    named = [(found.node, found.message.split(" (")[0]) for found in validation.findings if found.severity != "warning"]
    counts = {
        "exact": int(named == ([(node, f"GPU {gpu}")] if is_faulty else [])),
        "blamed": len(set(validation.bad_nodes) - {node if is_faulty else None}),
        "warned": int(any(found.severity == "warning" for found in validation.findings)),
    }
    return counts, launcher.after_rounds[-1][0] - launcher.after_host_checks[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=list(CLUSTERS))
    parser.add_argument("--spreads", type=float, nargs="+", default=SPREADS, help="in percent")
    parser.add_argument("--times", type=float, default=1, help=f"a factor on the number of clusters, {CLUSTERS}")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| Spread | Fault | Clusters | Exact | Healthy nodes blamed | With a warning | Longest, s |")
    print("|---" * 7 + "|")
    for spread in options.spreads:
        for is_faulty in (False, True):
            scores = [
                score(size, spread, f"{options.seed} {spread} {is_faulty} {size} {number}", is_faulty)
                for size in options.sizes
                for number in range(max(round(CLUSTERS.get(size, 1) * options.times), 1))
            ]
            sums = sum((Counter(counts) for counts, _ in scores), Counter[str]())
            cells = len(scores), sums["exact"], sums["blamed"], sums["warned"], round(max(s for _, s in scores))
            fault = "A GPU lost 15%" if is_faulty else "None"
            print(f"| {spread:g}% | {fault} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
