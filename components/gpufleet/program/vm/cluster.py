"""The VmCluster component: its resources, in the order in which they are created."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import pulumi

from gpufleet.program.cluster import Cluster, with_protect
from gpufleet.program.support.args import ArgsError, cloud_name
from gpufleet.program.support.gate import ready_after
from gpufleet.program.support.outputs import apply_to, by_field, known_or
from gpufleet.program.support.plugin_resource import (
    if_set,
    invoke,
    is_live,
    late,
    output,
    plain,
    secret,
    subset,
)
from gpufleet.program.support.secrets import with_secrets
from gpufleet.program.vm import outputs
from gpufleet.program.vm.args import check_node_names, claim_node_names
from gpufleet.program.vm.placement import disk_types, placement_inputs
from gpufleet.program.vm.pools import PoolResources
from gpufleet.spec.cluster import MAIN_POOL, ClusterSpec, node_names
from gpufleet.spec.node_controls import NodeControls
from gpufleet.spec.storage import DiskSpec, FilesystemSpec
from gpufleet.spec.traits import cloud_traits
from gpufleet.spec.users import root_keys
from gpufleet.state import tokens
from gpufleet.state.claim import NodeClaimInputs, NodeClaimState
from gpufleet.state.functions import OPEN_CONNECTIONS, ConnectionsArguments
from gpufleet.state.install import InstallSettings
from gpufleet.state.keys import KeysInputs, KeysState
from gpufleet.state.network import FirewallInputs, FirewallState
from gpufleet.state.node_set import NodeSetInputs, NodeSetOutputs
from gpufleet.state.outputs import VmNode, VmPool
from gpufleet.state.placement import PlacementState
from gpufleet.state.setup import SetupInputs, SetupSettings, SetupState
from gpufleet.state.volume import Volume

if TYPE_CHECKING:
    from pulumi_command.remote import ConnectionArgs


class VmCluster(Cluster[VmNode]):
    """VMs in a closed network. Each pool of GPU nodes has an InfiniBand partition, and is validated with NCCL.

    A bad verdict fails `pulumi up`, after the stack's outputs have been written. The failure first waits for
    `gate_after`: pass it the exports that other providers' resources may still be working on.
    """

    def __init__(
        self,
        name: str,
        args: ClusterSpec,
        opts: pulumi.ResourceOptions | None = None,
        *,
        gate_after: pulumi.Input[Any] = None,
    ) -> None:
        check_node_names(cloud_name(name), args)
        claim_node_names(name, args)
        super().__init__(tokens.VM_CLUSTER, name, with_secrets(with_protect(opts, args.protect), args))
        self._args = args
        self._volumes: list[DiskSpec | FilesystemSpec] = [*args.disks, *args.filesystems]
        self.placement = self._child(tokens.PLACEMENT, "placement", placement_inputs(name, args), PlacementState)
        self._pools = {pool: PoolResources(name, pool, args, self.placement.state) for pool in args.all_pools()}
        self._add_prerequisites()
        self._add_node_claim()
        self._add_nodes()
        self._add_validation(gate_after)
        self.hooks = self._add_node_hooks()
        self.register_outputs({"validation": self.validation})

    def connection(self, node: str) -> "pulumi.Output[ConnectionArgs]":
        """Returns a node's connection for your own `remote.Command`. It resolves once the cluster has passed.

        The firewall then admits `deployer` until this `pulumi up` ends. It is not opened for a destroy.
        """
        from gpufleet.program.vm.hooks import connection_args

        def pick(running: dict[str, Any]) -> Any:
            if node not in running:
                raise ArgsError(f"{self._name} has no running node {node!r} to connect to")
            return running[node]

        return connection_args(self._connections.apply(pick))

    def mount_points(self) -> pulumi.Output[list[str]]:
        """Returns where the main pool's nodes have their disks, filesystems and scratch."""
        paths, scratch = [each.mount_point for each in self._volumes], self._args.scratch
        machine = output(self.placement.state.machine)
        return machine.apply(lambda found: [*paths, scratch] if scratch and found.get("local_disks") else paths)

    @cached_property
    def _connections(self) -> pulumi.Output[dict[str, Any]]:
        access = output(self.node_set.state.access)
        arguments = ConnectionsArguments(access=late(access), preview=not is_live(), after=late(self.ready))
        found = invoke(OPEN_CONNECTIONS, arguments, pulumi.InvokeOptions(parent=self))
        return pulumi.Output.secret(found.apply(lambda result: result["nodes"]))

    @property
    def _accounts_and_scratch(self) -> dict[str, Any]:
        """Only those that are set, since Pulumi keeps a null that is inside a secret."""
        return {name: value for name in ("users", "scratch") if (value := getattr(self._args, name))}

    def _add_prerequisites(self) -> None:
        args, placed = self._args, self.placement.state
        racks = None
        if cloud_traits(args.cloud.name).creates_racks:
            racks = apply_to(outputs.has_racks, output(placed.machine), known_or(output(placed.placed), {}))
        self._add_claim_and_network(
            args.cloud, self._volumes, placed.site, placed.location, placed.subnet, args.tags, racks=racks
        )
        keys = KeysInputs.model_construct(
            management_key=secret(late(args.management_key)),
            rotate_management_key=args.rotate_management_key,
            user_keys=late(root_keys(args.ssh_keys, args.users)),
        )
        self.keys = self._child(tokens.KEYS, "keys", keys, KeysState, [self.placement])

        for pool in self._pools.values():
            if pool.may_need_partition:
                pool.partition = self.add_partition(self, pool.prefix, placed.location, late(pool.placed("fabric")))
        self.partition, self.partition_id = self._pools[MAIN_POOL].partition, self._pools[MAIN_POOL].partition_id
        self._node_pools = {name: self._pools[name].node_pool() for name in args.pools}
        # The state of an older release lacks this output, which a preview would take for unknown.
        chosen = output(placed.jump_node).apply(lambda node: node or None)
        self._jump_host = late(chosen if args.pools and args.jump_host is None else args.jump_host)

        types, protected = disk_types(args), bool(self._protect)
        for each in self._volumes:
            self._add_disk_set(each, placed.names, live=is_live(), protected=protected, disk_type=types.get(each.name))

    def _add_node_claim(self) -> None:
        args, placed, validation = self._args, self.placement.state, self._args.validation
        repair_settings = [*validation.retest_settings(), validation.max_replacements, bool(self._protect)]
        # The plugin only compares these two with their previous values, so their keys are part of the state's format.
        intent: dict[str, Any] = {
            "names": placed.names,
            "boot_disk_gib": placed.boot_disk_gib,
            "purchase": placed.purchase,
            "image": placed.pinned_image,
            "partition": self.partition_id,
            "replace": args.replace,
            "stopped": args.stopped,
            "public_ip": args.public_ip,
            "volumes": [*self.disk_sets],
        }
        on_nodes: dict[str, Any] = {
            "ssh_keys": args.ssh_keys,
            "nccl": args.nccl,
            "startup_script": args.startup_script,
            "quarantine": args.quarantine,
            "adopt": args.adopt,
            "least": args.nodes.min,
            "repairs": validation.on_failure == "replace" and repair_settings,
        }
        # Left out when they are not set, so that a stack which has none of them sees no edit.
        if args.pools:
            intent |= {"pools": self._node_pools, "jump_host": self._jump_host}
        if args.scratch:
            intent["scratch"] = args.scratch
        if self.disk_sets or args.service_account is not None:
            disks = (output(disk_set.state.disks) for disk_set in self.disk_sets.values())
            ids = apply_to(lambda *found: sorted(disk["id"] for each in found for disk in each.values()), *disks)
            on_nodes["gives"] = pulumi.Output.all(ids, args.service_account).apply(
                lambda got: [*got[0], *filter(None, got[1:])]
            )
        on_nodes |= self._accounts_and_scratch
        inputs = NodeClaimInputs.model_construct(
            **self._owner, network=self.network.state.network, intent=intent, on_nodes=secret(on_nodes), live=is_live()
        )
        disk_sets = [*self.disk_sets.values()]
        self.node_claim = self._child(tokens.NODE_CLAIM, "node-claim", inputs, NodeClaimState, disk_sets)

    def _add_firewall(self, only_addresses: pulumi.Output[Any] | None = None) -> None:
        inputs = FirewallInputs.model_construct(
            **self._owner,
            cluster=self._name,
            network=self.network.state.network,
            allow_from=late(self._args.allow_from),
            open_ports=self._args.open_ports,
            only_addresses=plain(only_addresses),
            tags=self._tags,
        )
        depends_on = [self.node_claim] if only_addresses is None else []
        self.firewall = self._child(tokens.FIREWALL, "firewall", inputs, FirewallState, depends_on)

    def _add_nodes(self) -> None:
        args, placed, keys = self._args, self.placement.state, self.keys.state
        # In a network that others share, the rules name the nodes' addresses, and so come after the nodes.
        shared_network = args.cloud.subnet is not None
        if not shared_network:
            self._add_firewall()
        volumes = tuple(
            Volume.model_construct(mount=each.mount_point, keep=each.keep, disks=self.disk_sets[each.name].state.disks)
            for each in self._volumes
        )
        settings = SetupSettings.model_construct(
            ssh_keys=late(args.ssh_keys),
            peer_public_key=keys.peer_public_key,
            peer_private_key=keys.peer_private_key,
            nccl=args.nccl,
            startup_script=late(args.startup_script),
        ).model_copy(update=self._accounts_and_scratch)
        commands = args.hooks.before_destroy
        before_destroy = pulumi.Output.all(*commands).apply(outputs.bash_script) if commands else None
        inputs = NodeSetInputs.model_construct(
            **self._owner,
            revision=self.node_claim.state.revision,
            given=self.node_claim.state.given,
            cluster=self._name,
            names=placed.names,
            least=args.nodes.min + args.spares,
            spares=if_set(args.spares or None),
            location=placed.location,
            machine=placed.machine,
            image=placed.pinned_image,
            boot_disk_gib=placed.boot_disk_gib,
            purchase=placed.purchase,
            network=self.network.state.network,
            shared_network=shared_network,
            partition=late(self.partition_id),
            public_ip=args.public_ip,
            jump_host=self._jump_host,
            allow_from=late(args.allow_from),
            public_key=keys.public_key,
            private_key=keys.private_key,
            volumes=volumes,
            orders=subset(NodeControls, args),
            # Pulumi's own `protect` would still let an update remove every node. `_protect` includes the parents'.
            protected=bool(self._protect),
            power_off_at=args.power_off_at,
            before_destroy=secret(late(before_destroy)),
            setup=secret(settings),
            validation=args.validation,
            pools=if_set(self._node_pools or None),
            reserves_address=if_set(placed.reserves_address if args.pools else None),
            service_account=late(args.service_account),
            tags=self._tags,
            live=is_live(),
        )
        depends_on = [] if shared_network else [self.firewall]
        self.node_set = self._child(tokens.NODE_SET, "nodes", inputs, NodeSetOutputs, depends_on)
        self.nodes = output(self.node_set.state.nodes)
        if shared_network:
            self._add_firewall(self.nodes.apply(lambda nodes: [ip for each in nodes if (ip := each.get("private_ip"))]))

        self._installer = InstallSettings.model_construct(
            token=self.claim.state.token,
            cloud_names=late(self.nodes.apply(lambda nodes: {node["name"]: node["cloud_name"] for node in nodes})),
            timeouts=args.timeouts,
            image=if_set(args.validation.container_image),
        )
        setup = SetupInputs.model_construct(
            access=self.node_set.state.access,
            settings=inputs.setup,
            machine=placed.machine,
            machines=if_set({name: pool.machine for name, pool in self._node_pools.items()} or None),
            volumes=volumes,
            earlier_problems=self.node_set.state.unreached,
            timeouts=args.timeouts,
            installer=self._installer,
            live=args.validation.enabled and is_live(),
        )
        self.setup = self._child(tokens.SETUP, "setup", setup, SetupState, [self.firewall])

    def _add_validation(self, gate_after: pulumi.Input[Any]) -> None:
        args, pools = self._args, self._pools.values()
        for pool in pools:
            pool.add_validation(self, self.node_set.state, self.setup.state, self._installer)
        self.test = self._pools[MAIN_POOL].gated.test
        self._set_outputs()

        awaited = [self.outputs, gate_after]
        if args.hooks.on_verdict is not None:
            from gpufleet.program.vm.hooks import add_verdict_hook

            awaited.append(add_verdict_hook(self, self._name, args.hooks.on_verdict, self.validation).id)
        billing = apply_to(outputs.billing, self.nodes, self.cost)
        for pool in pools:
            pool.gated.add_gate(awaited, pool.problems, billing)
        self.gate, self.gates = self._pools[MAIN_POOL].gated.gate, [pool.gated.gate for pool in pools]
        self.ready = ready_after(*self.gates)

    def _set_outputs(self) -> None:
        args, placed, node_set, setup = self._args, self.placement.state, self.node_set.state, self.setup.state
        self.hostfile = output(node_set.hostfile)
        self.ssh_config = output(node_set.ssh_config)
        self.known_hosts = output(node_set.known_hosts)
        self.nccl_env = output(setup.nccl_env)
        disk_sets = [output(disk_set.state.disks) for disk_set in self.disk_sets.values()]
        # The state of an older release lacks the outputs that have a fallback here.
        stored = [output(placed.names), self.nodes, known_or(output(node_set.left_disks), []), *disk_sets]
        self.disks = apply_to(partial(outputs.disks, args), *stored)
        # A pool that the spec no longer has bills for as long as it has nodes.
        main = [output(placed.machine), output(placed.boot_disk_gib), output(placed.purchase)]
        extras = [known_or(output(node_set.addresses), []), known_or(output(node_set.has_local_disks), fallback=False)]
        priced = [self.nodes, self.disks, *extras, known_or(output(placed.placed), {}), *main]
        self.cost = apply_to(partial(outputs.cost, self._name, args), *priced)
        pools = {name: pool.summary(setup) for name, pool in self._pools.items()}
        self.pools = {name: cast(pulumi.Output[VmPool], by_field(fields)) for name, fields in pools.items()}
        self.validation = self._pools[MAIN_POOL].gated.validation
        if args.pools:
            verdicts = (apply_to(lambda *it: it, pool["gpus_per_node"], pool["validation"]) for pool in pools.values())
            self.validation = apply_to(lambda *found: outputs.cluster_validation(found), *verdicts)
        exported = ("nodes", "hostfile", "ssh_config", "known_hosts", "nccl_env", "disks", "cost", "validation")
        self.outputs = {name: getattr(self, name) for name in exported} | ({"pools": pools} if args.pools else {})

    def _add_node_hooks(self) -> list[pulumi.Resource]:
        args = self._args
        if args.stopped or not (args.hooks.files or args.hooks.after_create):
            return []
        from gpufleet.program.vm.hooks import add_node_hooks, connection_args

        every = node_names(self._name, args.nodes.max + args.spares, args.without)
        names = [name for name in every if name not in args.quarantine]
        ids = self.nodes.apply(lambda nodes: {node["name"]: node["id"] for node in nodes})

        def connection(node: str) -> "pulumi.Output[ConnectionArgs]":
            # A spare that is not running must not fail the deploy. Its hooks go to a node that has had its own, where
            # they change nothing, and come back once it runs.
            return connection_args(self._connections.apply(lambda up: next(filter(None, map(up.get, (node, *names))))))

        return add_node_hooks(self, names, args.hooks, connection if args.spares else self.connection, ids)
