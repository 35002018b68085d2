"""Creates, deletes, stops and starts a node set's VMs, and records each result at once."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpufleet.clouds.bad_hosts import report_bad_hosts
from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud, Poll
from gpufleet.clouds.errors import CloudError, TransientError
from gpufleet.clouds.guard import RemovalPolicy, check_removal, guarded_delete, guarded_restart, guarded_stop
from gpufleet.clouds.model import Address, Node, NodeRequest
from gpufleet.clouds.reconciler import Failures, raise_failures
from gpufleet.clouds.tags import retag
from gpufleet.provider.vm.addresses import address_kinds
from gpufleet.provider.vm.disruption import Disruptions
from gpufleet.provider.vm.inventory import new_member, vm_name
from gpufleet.provider.vm.leftovers import reserve_address
from gpufleet.provider.vm.ordered import Ordered
from gpufleet.provider.vm.purchases import check_reservations, lacks_room, node_request
from gpufleet.provider.vm.racks import ensure_rack
from gpufleet.provider.vm.ssh_steps import run_before_destroy
from gpufleet.state.node_set import Member, NodeSetState
from gpufleet.wording import name_list


class Vms:
    def __init__(self, context: Context, cloud: Cloud, state: NodeSetState, ordered: Ordered) -> None:
        self._context = context
        self._cloud = cloud
        self._state = state
        self._reconciler = context.reconciler(cloud, cloud.nodes, state.orders.timeouts.cloud_seconds)
        self._creating: dict[str, tuple[str, int]] = {}
        """By VM name, the node and generation of each create in progress."""
        jump_host = state.jump_node() or state.jump_host
        self._addresses = address_kinds(cloud.traits, state.cluster, state.all_names(), state.public_ip, jump_host)
        self._strays = {vm.id: vm for vm in state.strays}
        self.members = dict(state.members)
        self.disruptions = Disruptions(context, state, ordered)

    def state(self) -> NodeSetState:
        """Returns the state with every id seen so far, so that a failure or Ctrl-C at any point loses none."""
        members = dict(self.members)
        for name, (node, generation) in self._creating.items():
            if node not in members and (vm := self._reconciler.seen.get(name)):
                members[node] = new_member(self._state, node, vm, generation, self._state.members.get(node))
        ids = {member.vm.id for member in members.values()}
        strays = tuple(vm for vm in self._strays.values() if vm.id not in ids)
        return self._state.model_copy(update={"members": members, "strays": strays})

    def update_state(self, **fields: object) -> None:
        self._state = self._state.model_copy(update=fields)

    def update_pool(self, pool: str | None, field: str, value: object) -> None:
        self._state = self._state.with_pool(pool, field, value)

    def count(self, pool: str | None, field: str) -> None:
        self.update_pool(pool, field, self._state.of_pool(pool, field) + 1)

    def update_members(self, nodes: Iterable[str], **fields: object) -> None:
        for node in nodes:
            self.members[node] = self.members[node].model_copy(update=fields)

    def replacement_name(self, node: str) -> str:
        return vm_name(self._state, node, self.members[node].generation + 1)

    async def check_busy(self, nodes: Iterable[str], strays: Sequence[Node] = (), *, forcible: bool = True) -> None:
        await check_removal([*self._vms_of(nodes), *strays], self._policy(forcible=forcible), destroys=False)

    async def add(self, nodes: Iterable[str]) -> Failures:
        created, failures = await self._create(dict.fromkeys(nodes, 0), {})
        self.members |= created
        await check_reservations(self._context.messages, self._cloud, self._state, created)
        return failures

    async def replace(self, nodes: list[str], reason: str = "to rebuild them", *, forcible: bool = True) -> None:
        """Creates the new VMs first wherever it can, so that a lack of stock costs no node."""
        previous = {node: self.members[node] for node in nodes}
        await check_removal(self._vms_of(nodes), self._policy(forcible=forcible))
        await self._delete_nodes(await self._must_go_first(nodes), self._policy(reason, forcible=forcible), {})
        generations = {node: member.generation + 1 for node, member in previous.items()}
        created, failures = await self._create(generations, previous)
        superseded = [node for node in created if node in self.members]
        await self._delete_nodes(superseded, self._policy(reason, forcible=forcible), created)
        self.members |= created
        await check_reservations(self._context.messages, self._cloud, self._state, created)
        if kept := [node for node in failures if node in self.members]:
            failures[kept[0]] = CloudError(f"{failures[kept[0]]}. The old node is kept; `without` would give it up")
        raise_failures(failures)

    async def drop(self, nodes: list[str]) -> None:
        await self._delete_nodes(nodes, self._policy("the spec no longer has them"), {})

    async def roll_back(self, new_nodes: list[str]) -> None:
        """Deletes nodes that this update created. Nobody has used them, so `protect` and the busy check are off."""
        policy = self._policy("not all new nodes arrived, and `on_shortfall` is rollback")
        await self._delete_nodes(new_nodes, replace(policy, busy=None, protected=False), {})

    async def delete_strays(self, vms: list[Node]) -> None:
        await self._delete(vms, self._policy("they have the cluster's token, but are not among its nodes"))

    async def start(self, nodes: list[str]) -> None:
        async def start_once_stopped(vm: Node, key: str) -> Poll | None:
            if not vm.halted:
                raise TransientError(f"it is {vm.status}")
            return await self._cloud.start(vm, key)

        for pool in self._state.by_pool(nodes):
            self.count(pool, "starts")
        await self.change("starting", nodes, start_once_stopped, lambda vm: vm.ready)

    async def stop(self, nodes: list[str], reason: str) -> None:
        vms, policy = self._vms_of(nodes), self._policy(reason)
        with self._recording(vms):
            raise_failures(await guarded_stop(self._context.messages, self._reconciler, self._cloud, vms, policy))

    async def restart(self, nodes: list[str], in_guest: Callable[[Node], Awaitable[None]] | None = None) -> None:
        vms, messages = self._vms_of(nodes), self._context.messages
        with self._recording(vms):
            raise_failures(
                await guarded_restart(messages, self._reconciler, self._cloud, vms, self._policy(), in_guest)
            )

    async def report_bad_hosts(self, reasons: Mapping[str, str]) -> None:
        bad = {node: (self.members[node].vm, reason) for node, reason in reasons.items()}
        await report_bad_hosts(self._context.messages, self._cloud, bad)

    async def move(self, nodes: list[str]) -> None:
        to = {self.members[node].vm.id: str(self._state.pool_of(node).partition) for node in nodes}
        await self.stop(nodes, "to move them to another partition")
        await self.change(
            "moving", nodes, lambda vm, key: self._cloud.move(vm, to[vm.id], key), lambda vm: vm.partition == to[vm.id]
        )

    async def set_security_group(self, nodes: list[str]) -> None:
        """Puts adopted VMs in the cluster's security group and no other, so that `allow_from` applies to them."""
        if not nodes:
            return
        group = str(self._state.network.security_group)
        earlier = sorted({other for vm in self._vms_of(nodes) for other in vm.security_groups} - {group})
        self._context.messages.warn(
            f"{name_list(nodes)}: the cluster's security group takes the place of "
            f"{', '.join(earlier) or 'the default one'}, so only `allow_from` gets in, to SSH and `open_ports`"
        )
        await self.change(
            "securing",
            nodes,
            lambda vm, key: self._cloud.set_security_group(vm, group, key),
            lambda vm: vm.security_groups == (group,),
        )

    async def tag_adopted(self, dropped_keys: Collection[str]) -> None:
        """The claim tags whatever has the token, which an adopted VM lacks."""
        state = self._state
        adopted = [member.vm for member in self.members.values() if not member.vm.name.endswith(state.token)]
        await retag(self._context, self._cloud, self._cloud.nodes, adopted, state.tags, dropped_keys)

    def _vms_of(self, nodes: Iterable[str]) -> list[Node]:
        return [self.members[node].vm for node in nodes]

    def _policy(self, reason: str = "", *, forcible: bool = True) -> RemovalPolicy:
        return self.disruptions.policy(self.state(), reason, forcible=forcible)

    async def _delete_nodes(self, nodes: list[str], policy: RemovalPolicy, replacements: Mapping[str, Member]) -> None:
        async def prepare() -> None:
            await run_before_destroy(self._context, self.state(), nodes)
            # The old VM stays in state, as a stray, until it is gone.
            for node in replacements.keys() & nodes:
                self._strays[self.members[node].vm.id] = self.members[node].vm
                self._strays.pop(replacements[node].vm.id, None)
                self.members[node] = replacements[node]

        await self._delete(self._vms_of(nodes), replace(policy, prepare=prepare))

    async def _delete(self, vms: list[Node], policy: RemovalPolicy) -> None:
        with self._recording(vms):
            raise_failures(await guarded_delete(self._context.messages, self._reconciler, vms, policy))

    async def change(
        self,
        verb: str,
        nodes: list[str],
        request: Callable[[Node, str], Awaitable[Poll | None]],
        is_done: Callable[[Node], bool],
    ) -> None:
        vms = self._vms_of(nodes)
        with self._recording(vms):
            failures = await self._reconciler.change(verb, vms, request, is_done)
        node_of = {vm.name: node for node, vm in zip(nodes, vms, strict=True)}
        raise_failures({node_of.get(name, name): error for name, error in failures.items()})

    @contextmanager
    def _recording(self, vms: list[Node]) -> Iterator[None]:
        """Records what became of the VMs, even if the block fails or is cancelled."""
        try:
            yield
        finally:
            nodes = {member.vm.id: node for node, member in self.members.items()}
            for vm in vms:
                now = self._reconciler.latest.get(vm.id, vm)
                if not now:
                    self._strays.pop(vm.id, None)
                    self.members.pop(nodes.get(vm.id, ""), None)
                elif vm.id in nodes:
                    self.update_members([nodes[vm.id]], vm=now)

    async def _create(
        self, generations: Mapping[str, int], previous: Mapping[str, Member]
    ) -> tuple[dict[str, Member], Failures]:
        if not generations:
            return {}, {}
        state, seen = self._state, self._reconciler.seen
        names = {node: vm_name(state, node, generation) for node, generation in generations.items()}
        racks = {pool: await ensure_rack(self._context, self._cloud, state, pool) for pool in state.by_pool(names)}
        requests = {name: await self._request(node, racks[state.pool_name(node)]) for node, name in names.items()}
        self._creating = {name: (node, generations[node]) for node, name in names.items()}
        failed = await self._reconciler.ensure(requests, tags=state.tags)
        self._strays = {id_: vm for id_, vm in self._strays.items() if vm.name not in self._creating}
        self._creating = {}
        self.disruptions.forget_idle()
        existing = {node: seen[name] for node, name in names.items() if name in seen}
        # A replacement is a stray until it has taken the node's place.
        self._strays |= {vm.id: vm for node, vm in existing.items() if node in self.members}
        created = {
            node: new_member(state, node, vm, generations[node], previous.get(node))
            for node, vm in existing.items()
            # A VM that failed and still exists is recorded too, unless that would displace a working node.
            if not (names[node] in failed and node in self.members)
        }
        return created, {node: failed[name] for node, name in names.items() if name in failed}

    async def _request(self, node: str, rack: str | None) -> NodeRequest:
        return node_request(self._state, node, self._addresses[node], await self._address_of(node), rack)

    async def _address_of(self, node: str) -> Address | None:
        state = self._state
        if not (state.reserves_address and node == state.jump_node()):
            return None
        address = await reserve_address(self._context, self._cloud, state, node)
        self.update_state(addresses=(*(other for other in state.addresses if other.id != address.id), address))
        return address

    async def _must_go_first(self, nodes: list[str]) -> list[str]:
        """Returns the nodes whose new VM can be created only once the old one is deleted."""
        state, first = self._state, []
        for node in nodes:
            vm, address = self.members[node].vm, await self._address_of(node)
            # A data disk or an address belongs to one VM at a time. A stopped VM may not show its address.
            holds_address = address and (vm.public_ip == address.ip or not vm.ready)
            if holds_address or any(node in volume.disks for volume in state.volumes):
                first.append(node)
        for others in state.by_pool(node for node in nodes if node not in first).values():
            addresses = sum(self._addresses[node] != "none" for node in others)
            if await lacks_room(self._cloud, state, [self.members[node] for node in others], addresses):
                first += others
        return first
