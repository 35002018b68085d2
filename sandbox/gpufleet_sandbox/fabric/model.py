"""Simulates nccl-tests and ib_write_bw runs on a cluster."""

import math
import operator
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet_sandbox.fabric.host import Host, Node, Port, describe_host
from gpufleet_sandbox.fabric.losses import draw_loss
from gpufleet_sandbox.fabric.routing import WITHOUT_GPUDIRECT, routes
from gpufleet_sandbox.fabric.runs import SPLIT_BY_RANK, Failure, Member, Rank, Row, Run, Settings, Test
from gpufleet_sandbox.fabric.speeds import Curve, Endpoint, Paths, curve, rack_curve
from gpufleet_sandbox.fabric.uplinks import Traffic
from gpufleet_sandbox.fabric.wiring import Wiring, payload_speed
from gpufleet_sandbox.faults import Fault

SPLITS = {"AND": operator.and_, "OR": operator.or_, "MOD": operator.mod, "DIV": operator.floordiv}
BUSY_MEMORY_SHARE = 0.8
_SOCKET_GBYTES = 6.2
_RETRY_SECONDS = 30.0
"""How long a NIC retries a peer that does not answer."""


class Fabric:
    """For a given seed, the nth run on a set of nodes always has the same noise, whatever runs on other nodes."""

    def __init__(
        self, nodes: Sequence[Node], faults: Sequence[Fault] = (), seed: int = 0, nodes_per_leaf: int = 16
    ) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._wiring = Wiring(nodes, faults, nodes_per_leaf)
        self.at_once = self._wiring.uplinks.at_once
        """`with fabric.at_once(tests):` says what runs at the same time. Outside it, a run has the fabric to itself."""
        self._seed = seed
        self._draws: Counter[str] = Counter()
        self._hosts: dict[str, Host] = {}

    def host(self, name: str, at: float = 0) -> Host:
        """Return a node's hardware state, `at` seconds after it booted."""
        if at:
            return describe_host(self.nodes[name], self._wiring.faults[name], at)
        if name not in self._hosts:
            self._hosts[name] = describe_host(self.nodes[name], self._wiring.faults[name], 0)
        return self._hosts[name]

    def rack_of(self, name: str) -> tuple[int, list[tuple[str, Host]]]:
        """Return a node's place in its rack, and the address and state of each node there."""
        own = self.nodes[name]
        rack = [node for node in self.nodes.values() if (node.partition, node.rack) == (own.partition, own.rack)]
        return rack.index(own), [(node.address, self.host(node.name)) for node in rack]

    def run(self, test: Test, names: Sequence[str], settings: Mapping[str, Settings] | None = None) -> Run:
        members = [self._member(name, (settings or {}).get(name, Settings())) for name in names]
        ranks = tuple(
            Rank(member, device)
            for member in members
            for device in member.settings.gpus or test.gpus or range(max(member.node.board.gpus, 1))
        )
        groups = _groups(test.split, len(ranks), len(ranks) // len(members))
        run = Run(test, _assign_routes(ranks, groups, loopback=test.loopback), groups)
        # The send, receive and expected buffers must fit, along with 1 GiB for NCCL itself.
        limit = min(member.host.model.memory_mib * 2**20 - 2**30 for member in members) // (3 if test.checks else 2)
        sizes = [size for size in test.sizes if size <= limit]
        if failure := next(self._failures(run, members, max(sizes, default=0) / limit), None):
            waits = {"hung": math.inf, "unreachable": math.inf, "no-answer": _RETRY_SECONDS}
            return replace(run, failure=failure, seconds=waits.get(failure.cause, 0.0))
        return self._measure(replace(run, size_limit=limit if len(sizes) < len(test.sizes) else None), members, sizes)

    def ib_write_bw(self, name: str, nic: int, peer: str, peer_nic: int) -> float:
        """Return the Gb/s between two compute NICs, numbered from 0, or 0 if they cannot connect."""
        ends = {(name, nic), (peer, peer_nic)}
        if not self._wiring.connected(self.nodes[name], self.nodes[peer]) or not (
            self.nodes[name].board.rails_joined or nic == peer_nic
        ):
            return 0.0
        rng = self.rng([f"{name}/{nic}", f"{peer}/{peer_nic}"])
        speeds = []
        for end, index in sorted(ends):
            node, host = self.nodes[end], self.host(end)
            opens = host.reachable and not self._wiring.has(end, "tcp-fallback")
            wanted = host.layout.compute[index]
            if not opens or not any(port.active and port.nic is wanted for port in host.ports):
                return 0.0
            speed = self._wiring.nic_speeds(node, rng, wire=len(ends) > 1)[index]
            narrow = any(gpu.pcie_width < 16 and _nearest_nic(node, gpu.slot) == index for gpu in host.gpus)
            speeds.append(speed * (0.5 if narrow else 1) * (1 if host.peermem else WITHOUT_GPUDIRECT))
        return 8 * min(speeds) * self._wiring.path_speed(name, peer) * rng.gauss(1.002, 0.001)

    def faults(self, name: str, *kinds: str) -> list[Fault]:
        """Return a node's faults of these kinds."""
        return [fault for fault in self._wiring.faults[name] if fault.name in kinds]

    def noise(self, name: str, rng: random.Random, usual: float) -> float:
        """Draw the factor on one measurement's time. `usual` is its spread without the fault `noise`."""
        if spreads := [fault.spread for fault in self.faults(name, "noise")]:
            return rng.lognormvariate(0, max(spreads))
        return rng.gauss(1, usual)

    def path_speeds(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the share of its NICs' speed that each pair gets, when these pairs and no others run at once."""
        wiring, slow = self._wiring, self._wiring.slow_path_nodes
        return [
            share * wiring.path_speed(one, other) if one in slow or other in slow else share
            for (one, other), share in zip(pairs, wiring.uplinks.pair_shares(pairs), strict=True)
        ]

    def lanes(self, run: Run) -> list[list[float]]:
        """Return the GB/s out of each GPU of each node of a run, drawing flaky NICs anew."""
        members = list({rank.member.node.name: rank.member for rank in run.ranks}.values())
        rng = self.rng([member.node.name for member in members])
        speeds = {member.node.name: self._wiring.nic_speeds(member.node, rng) for member in members}
        return [end.lane_speeds for end in self._endpoints(run, run.ranks, speeds)]

    def rng(self, names: Sequence[str]) -> random.Random:
        """Return the random numbers of the next measurement that has these names."""
        key = " ".join(names)
        self._draws[key] += 1
        return random.Random(f"{self._seed} {self._draws[key]} {key}")

    def _member(self, name: str, settings: Settings) -> Member:
        host = self.host(name)
        ports = tuple(
            port
            for port in (() if self._wiring.has(name, "tcp-fallback") else host.ports)
            if port.active and _is_opened(port, settings)
        )
        return Member(self.nodes[name], host, settings, ports, gpudirect=host.peermem and settings.gpudirect)

    def _failures(self, run: Run, members: list[Member], memory_share: float) -> Iterator[Failure]:
        """Yield a run's failures, in the order in which it would encounter them."""
        devices = defaultdict(list)
        for rank in run.ranks:
            devices[rank.member.node.name].append(rank.device)
        yield from (Failure("unreachable", m) for m in members if not m.host.reachable)
        yield from (Failure("hung", m) for m in members if m.host.hung_driver)
        yield from (Failure("fabric-manager", m) for m in members if m.host.fabric_manager is False)
        yield from (Failure("too-few-gpus", m) for m in members if max(devices[m.node.name]) >= len(m.host.gpus))
        yield from (Failure("gpu-unavailable", rank.member) for rank in run.ranks if rank.gpu.error)
        if memory_share > 1 - BUSY_MEMORY_SHARE:
            yield from (Failure("out-of-memory", m) for m in members if m.host.gpus[0].busy)
        yield from (Failure("no-interface", m) for m in members if not m.settings.interface_found)
        yield from (Failure("no-network", m) for m in members if not m.ports and not m.settings.sockets_allowed)
        yield from (
            Failure("duplicate-gpu", m) for m in members if len(set(devices[m.node.name])) < len(devices[m.node.name])
        )
        yield from (Failure("small-shm", m) for m in members if not m.settings.enough_shm and len(run.ranks) > 1)
        yield from (Failure("hung", m) for m in members if self._wiring.has(m.node.name, "hung-node"))
        racks = Counter(member.domain for member in members)
        in_racks = [member for member in members if racks[member.domain] > 1]
        yield from (Failure("no-imex", m) for m in in_racks if not (m.host.imex and m.settings.imex_channel))
        if (len(racks) > 1 or run.test.loopback) and all(member.ports for member in members):
            yield from self._rdma_failures(run, members)
        elif not members[0].node.board.nics:
            # TCP keeps trying for minutes. Whatever the collective, all ranks first meet at the first node.
            names = [member.node.name for member in members]
            dead = self._wiring.dead_paths(names, ring=run.test.collective != "alltoall")
            dead += [path for path in self._wiring.dead_paths(names, ring=False) if names[0] in path]
            yield from (Failure("hung", m) for m in members if any(m.node.name in path for path in dead))

    def _rdma_failures(self, run: Run, members: list[Member]) -> Iterator[Failure]:
        yield from (Failure("memlock", m) for m in members if not m.settings.memlock or m.host.memlock != "unlimited")
        yield from (Failure("no-gid", rank.member) for rank in run.ranks if _lacks_its_gid(rank))
        used: dict[str, set[str]] = defaultdict(set)
        for rank in run.ranks:
            # In a VM that hides its PCIe switches, NCCL has been seen to take any device that it may open.
            taken = rank.member.ports if rank.member.node.board.topology_file else rank.ports
            used[rank.member.node.name].update(port.nic.role for port in taken)
        for member, peer in zip(members, [*members[1:], members[0]], strict=True):
            roles = used[member.node.name]
            if "management" in roles:
                yield Failure("mixed-link-layers", member, peer)
            elif "bridge" in roles or len(roles | used[peer.node.name]) > 1:
                yield Failure("no-answer", member, peer)
        for group in run.groups:
            first = run.ranks[group[0]].member
            for other in (run.ranks[rank].member for rank in group):
                if not self._wiring.connected(first.node, other.node):
                    yield Failure("no-answer", first, other)
        named = {member.node.name: member for member in members}
        dead = self._wiring.dead_paths(list(named), ring=run.test.collective != "alltoall")
        yield from (Failure("no-answer", named[one], named[other]) for one, other in dead)
        if not members[0].node.board.rails_joined:
            nics = {_nics_used(run, member) for member in members}
            is_unrelayed = run.test.collective == "alltoall" and not _relays(members[0], len(run.ranks))
            if len(nics) > 1 or ((run.test.loopback or is_unrelayed) and len(nics.pop()) > 1):
                yield Failure("no-answer", members[0], members[-1])

    def _measure(self, run: Run, members: list[Member], sizes: list[int]) -> Run:
        test = run.test
        rng = self.rng([member.node.name for member in members])
        # What a NIC sends to itself never reaches its cable.
        wire = len(members) > 1 or len(_nics_used(run, members[0])) > 1
        speeds = {member.node.name: self._wiring.nic_speeds(member.node, rng, wire=wire) for member in members}
        curves = [self._curve(run, [run.ranks[rank] for rank in group], speeds) for group in run.groups]
        # A test that is limited by the network varies less than one that is limited by the GPUs.
        spread = 0.002 if test.collective in ("alltoall", "sendrecv") or test.split else 0.004
        losses, kept = self._tcp_losses(members, rng)
        group_noise = [self.noise(members[0].node.name, rng, spread) / kept for _ in curves]
        corrupts = test.checks and any(self._wiring.has(member.node.name, "wrong-values") for member in members)
        tables: tuple[list[Row], list[Row]] = ([], [])
        total, rails = 0.0, [0.0]
        for requested in sizes:
            size = _rounded(test, requested, len(run.groups[0]))
            for in_place, rows in enumerate(tables):
                jitter = rng.gauss(1, 0.0005 + 0.03 * 2**22 / (size + 2**22))
                times = [curve.seconds(size) * drawn * jitter for curve, drawn in zip(curves, group_noise, strict=True)]
                averages = {"first": times[0], "mean": sum(times) / len(times), "min": min(times), "max": max(times)}
                algbw = size / averages[test.average] / 1e9
                checked = not in_place or test.collective not in ("alltoall", "sendrecv")
                wrong = rng.randint(1, 1 + size // 2**20) if corrupts and checked and size else 0
                rows.append(Row(size, averages[test.average], algbw, algbw * curves[0].factor, wrong))
                total += max(times) * (test.iterations + test.checks + 1)
                rails = [size * curve.factor / time / 1e9 for curve, time in zip(curves, times, strict=True)]
        total += test.warmups * max(curve.seconds(max(sizes, default=0)) for curve in curves)
        run = replace(run, tcp_losses=losses)
        return replace(run, rows=tuple(tables[0]), in_place=tuple(tables[1]), rails=tuple(rails), seconds=total)

    def _tcp_losses(self, members: list[Member], rng: random.Random) -> tuple[dict[str, float], float]:
        """Return what each node loses in a run over TCP, and the share of its speed that the run keeps."""
        if len(members) < 2 or all(member.ports for member in members):
            return {}, 1
        losses, kept = {member.node.name: 0.0 for member in members}, 1.0
        for name in losses:
            if faults := self.faults(name, "packet-loss"):
                losses[name], speed = draw_loss(max(1 - fault.speed for fault in faults), rng)
                kept = min(kept, speed)
        return losses, kept

    def _curve(self, run: Run, ranks: list[Rank], speeds: Mapping[str, list[float]]) -> Curve:
        ends = self._endpoints(run, ranks, speeds)
        if len(run.domains) < len({rank.member.node.name for rank in run.ranks}) and not run.test.loopback:
            links = [fault.speed for end in ends for fault in self.faults(end.name, "slow-rack-link")]
            return rack_curve(run.test, ends, min(links, default=1), list(run.domains.values()))
        if not ranks[0].member.node.board.nics:
            return curve(run.test, ends, Paths(self._wiring.path_speed, self._wiring.slow_path_nodes))
        if not all(rank.member.ports for rank in ranks):
            # The faults of paths are the RDMA fabric's, which this run does not use.
            return curve(run.test, ends, Paths(lambda *_: 1.0, ()))
        nics = min(1, _ranks_per_node(run) / max(ranks[0].member.node.board.nics, 1))
        share = self._wiring.uplinks.share(Traffic([end.name for end in ends], run.test.collective, nics))
        return curve(run.test, ends, Paths(self._wiring.path_speed, self._wiring.slow_path_nodes, share))

    def _endpoints(self, run: Run, ranks: Sequence[Rank], speeds: Mapping[str, list[float]]) -> list[Endpoint]:
        by_node = defaultdict(list)
        for rank in ranks:
            by_node[rank.member.node.name].append(rank)
        sockets = not all(local[0].member.ports for local in by_node.values())
        # All the groups of a split share the one Ethernet NIC.
        socket_speed = _SOCKET_GBYTES * len(ranks) / len(by_node) / _ranks_per_node(run) if sockets else None
        return [self._endpoint(local, speeds[name], socket_speed) for name, local in by_node.items()]

    def _endpoint(self, ranks: list[Rank], speeds: list[float], socket_speed: float | None) -> Endpoint:
        member, slots = ranks[0].member, [rank.gpu.slot for rank in ranks]
        node = member.node
        share = 0.5 if ranks[0].gpu.busy else 1.0
        nvlink = share * math.prod(
            fault.speed
            for fault in self._wiring.faults[node.name]
            if fault.name in ("bad-nvlink", "throttling") and fault.index % node.board.gpus in slots
        )
        if socket_speed:
            return Endpoint(node.name, member.host.model, nvlink, ((0, socket_speed),) * len(ranks))
        share *= 0.5 if member.settings.merged_nics else 1
        layout = member.host.layout
        compute = {nic.device: speed for nic, speed in zip(layout.compute, speeds, strict=True)}
        lanes = []
        for rank in ranks:
            assert rank.route
            nics = [layout.nics[position] for position in rank.route.nics]
            # A GPU loads its NICs evenly.
            speed = len(nics) * min(compute.get(nic.device) or payload_speed(nic.gbps) for nic in nics)
            speed *= share * rank.route.share(gpudirect=member.gpudirect) * rank.gpu.pcie_width / 16
            lanes.append((rank.route.nics[0], speed))
        return Endpoint(node.name, member.host.model, nvlink, tuple(lanes))


def _assign_routes(ranks: Sequence[Rank], groups: Sequence[Sequence[int]], *, loopback: bool) -> tuple[Rank, ...]:
    routed = list(ranks)
    for group in groups:
        by_node = defaultdict(list)
        for number in group:
            rank = ranks[number]
            if rank.member.ports and rank.device < len(rank.member.host.gpus):
                by_node[rank.member.node.name].append(number)
        for numbers in by_node.values():
            member = ranks[numbers[0]].member
            slots = tuple(ranks[number].gpu.slot for number in numbers)
            opened = tuple(sorted(port.position for port in member.ports))
            relays = member.host.model.nvlinks > 0 and not loopback
            found = routes(member.host.layout, slots, opened, member.settings.topology, relays=relays)
            for number, route in zip(numbers, found, strict=True):
                routed[number] = Rank(member, ranks[number].device, route)
    return tuple(routed)


def _relays(member: Member, ranks: int) -> bool:
    """Whether PXN is on. RCCL's `rcclSetPxn` leaves it off under 64 ranks on MI300X, and under 32 on MI355X."""
    by_default = not member.host.model.amd or ranks >= 64
    return by_default if member.settings.pxn is None else member.settings.pxn


def _is_opened(port: Port, settings: Settings) -> bool:
    if settings.devices is None:
        return port.nic.role == "compute"
    # libfabric does not read NCCL_IB_HCA.
    return bool(settings.devices) if port.nic.efa else port.device in settings.devices


def _lacks_its_gid(rank: Rank) -> bool:
    if rank.member.ports[0].infiniband or (index := rank.member.settings.gid_index) is None:
        return False
    return any(port.nic.roce and index not in (0, 1, port.first_ip_gid, port.first_ip_gid + 1) for port in rank.ports)


def _nics_used(run: Run, member: Member) -> frozenset[int]:
    return frozenset(nic for rank in run.ranks if rank.member is member and rank.route for nic in rank.route.nics)


def _nearest_nic(node: Node, slot: int) -> int:
    return slot * node.board.nics // node.board.gpus


def _ranks_per_node(run: Run) -> int:
    return sum(rank.member is run.ranks[0].member for rank in run.ranks)


def _groups(split: bool | str, ranks: int, per_node: int) -> tuple[tuple[int, ...], ...]:
    if not split:
        return (tuple(range(ranks)),)
    name, operand = (f"MOD {per_node}" if split is True else split).split()
    groups = defaultdict(list)
    for rank in range(ranks):
        groups[SPLITS[name](rank, int(operand, 0))].append(rank)
    return tuple(map(tuple, groups.values()))


def _rounded(test: Test, size: int, ranks: int) -> int:
    """Round a message size down as nccl-tests does: to 16 bytes per rank where each rank gets a share."""
    shared = test.collective in SPLIT_BY_RANK
    return size - size % (16 * ranks if shared else test.element_bytes)
