"""Serves Pulumi's provider protocol from the plugin's resources."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from importlib.metadata import version
from typing import Any, TypeVar

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.empty_pb2 import Empty
from google.protobuf.struct_pb2 import Struct
from google.rpc.status_pb2 import Status
from pulumi.runtime.proto import plugin_pb2, provider_pb2, provider_pb2_grpc

from gpufleet.clouds.context import Context
from gpufleet.clouds.model import Record
from gpufleet.clouds.session import Session
from gpufleet.errors import GpufleetError
from gpufleet.masking import mask
from gpufleet.provider.protocol import registry, unattended, wire
from gpufleet.provider.protocol.activity import Activity
from gpufleet.provider.protocol.command import engine_is_destroying
from gpufleet.provider.protocol.engine import Engine
from gpufleet.provider.protocol.old_passes import OldPasses
from gpufleet.provider.protocol.resource import GateError, Resource
from gpufleet.provider.removal_guard import PendingRemoval, refuse_if_busy
from gpufleet.spec.problems import parse
from gpufleet.spec.provider import ProviderArgs
from gpufleet.state import tokens
from gpufleet.state.functions import ERROR
from gpufleet.state.gate import PROGRAM_PORT
from gpufleet.state.sources import refuse_late_edits

Reply = TypeVar("Reply")
Call = grpc.aio.ServicerContext[Any, Any]
DiffKind = provider_pb2.PropertyDiff.Kind
DiffReply = provider_pb2.DiffResponse
DELETED_BEFORE_NODES = tuple(f"{tokens.VM_CLUSTER}${token}" for token in (tokens.VALIDATION, tokens.SETUP))
"""These record which nodes have passed, so they must stay if the nodes' delete is going to be refused."""
GATE_IDLE_SECONDS = 1


class _PartialError(Exception):
    """A failed create or update whose outputs the engine should still record."""

    def __init__(self, reason: str, resource_id: str, outputs: Struct, inputs: Struct) -> None:
        super().__init__(reason)
        self.detail = AnyMessage()
        self.detail.Pack(
            provider_pb2.ErrorResourceInitFailed(id=resource_id, properties=outputs, reasons=[reason], inputs=inputs)
        )


def _rpc(
    method: Callable[["Servicer", Any], Coroutine[Any, Any, Reply]],
) -> Callable[["Servicer", Any, Call], Awaitable[Reply]]:
    """Makes a call cancellable, and shows its errors as plain messages."""

    @wraps(method)
    async def call(self: "Servicer", request: Any, rpc: Call) -> Reply:
        wire.learn_secrets(request)
        task = asyncio.create_task(method(self, request))
        self.calls.add(task)
        task.add_done_callback(self.calls.discard)
        trailers: tuple[tuple[str, bytes], ...] = ()
        try:
            return await task
        except _PartialError as error:
            message = str(error)
            status = Status(code=grpc.StatusCode.UNKNOWN.value[0], message=message, details=[error.detail])
            trailers = (("grpc-status-details-bin", status.SerializeToString()),)
        except (Exception, asyncio.CancelledError) as error:
            message = _reason(error)
        finally:
            await self.engine.flush()
        await rpc.abort(grpc.StatusCode.UNKNOWN, message, trailers)

    return call


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, asyncio.CancelledError):
        return "cancelled. Run `pulumi up` to continue, or `pulumi destroy` to delete what exists."
    if isinstance(error, GpufleetError):
        return mask(str(error))
    return mask(f"a fault in gpufleet, please report it:\n{''.join(traceback.format_exception(error, limit=-4))}")


class Servicer(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, engine_address: str) -> None:
        self.engine = Engine(engine_address)
        self._engine_address = engine_address
        self.calls: set[asyncio.Task[Any]] = set()
        self.session = Session(ProviderArgs())
        self._declared: set[str] = set()
        self._version: str | None = None
        self._host: registry.ComponentHost | None = None
        self._activity = Activity()
        self._failed_gates = 0
        self._old_passes = OldPasses()

    def cancel_calls(self) -> None:
        for task in self.calls:
            if task is not asyncio.current_task() and not task.cancelling():
                task.cancel()

    @_rpc
    async def GetPluginInfo(self, _: Empty) -> plugin_pb2.PluginInfo:
        return plugin_pb2.PluginInfo(version=version("gpufleet"))

    @_rpc
    async def GetSchema(self, _: provider_pb2.GetSchemaRequest) -> provider_pb2.GetSchemaResponse:
        return provider_pb2.GetSchemaResponse(schema=registry.package_schema())

    @_rpc
    async def Construct(self, request: provider_pb2.ConstructRequest) -> provider_pb2.ConstructResponse:
        self._host = self._host or registry.component_host(self._engine_address, self._activity, self._version)
        reply = await self._host.construct(request)
        if "validation" in reply.state.fields:
            # With a verdict in hand, the program may write its outputs at any time, and this cannot be seen from here.
            # So this is the last chance for the nodes of every component that is still to come.
            await self._old_passes.try_to_withdraw()
            self._old_passes.is_settled = True
        return reply

    @_rpc
    async def DiffConfig(self, request: provider_pb2.DiffRequest) -> DiffReply:
        # Never a replacement: a provider only says how to reach the cloud.
        same = wire.decode(request.olds) == wire.decode(request.news)
        return DiffReply(changes=DiffReply.DIFF_NONE if same else DiffReply.DIFF_SOME)

    @_rpc
    async def Configure(self, request: provider_pb2.ConfigureRequest) -> provider_pb2.ConfigureResponse:
        settings = wire.decode(request.args).known
        self._version = settings.get("version")
        settings = {key: value for key, value in settings.items() if key not in ("version", "pluginDownloadURL")}
        self.session = Session(parse(ProviderArgs, settings, "the gpufleet provider"))
        self.session.withdraw_passes = self._old_passes.withdraw
        return provider_pb2.ConfigureResponse(acceptSecrets=True, acceptResources=True, supportsPreview=True)

    @_rpc
    async def Cancel(self, _: Empty) -> Empty:
        self.cancel_calls()
        return Empty()

    @_rpc
    async def Invoke(self, request: provider_pb2.InvokeRequest) -> provider_pb2.InvokeResponse:
        arguments = wire.decode(request.args).known
        returns_error = arguments.pop(ERROR, False)
        try:
            result = await registry.function(request.tok)(self._context(""), arguments)
        except GpufleetError as error:
            if not returns_error:
                raise
            result = {ERROR: _reason(error)}
        reply = provider_pb2.InvokeResponse()
        getattr(reply, "return").update(result)
        return reply

    @_rpc
    async def Check(self, request: provider_pb2.CheckRequest) -> provider_pb2.CheckResponse:
        refuse_late_edits()
        self._declared.add(request.urn)
        if PROGRAM_PORT in request.news.fields:
            self._old_passes.program_port = int(request.news.fields[PROGRAM_PORT].number_value)
            del request.news.fields[PROGRAM_PORT]
        new = wire.decode(request.news)
        if not new.unknown:
            parse(self._resource(request.urn).inputs_model, new.known)
        return provider_pb2.CheckResponse(inputs=request.news)

    @_rpc
    async def Diff(self, request: provider_pb2.DiffRequest) -> DiffReply:
        resource, old, new = self._resource(request.urn), wire.decode(request.olds).known, wire.decode(request.news)
        old_values = {key: old[key] for key in new.unknown if key in old}
        inputs = parse(resource.inputs_model, new.known | old_values)
        state = resource.state_model.model_validate(old)
        # A diff that checks the nodes takes seconds, and a failing gate should wait for it.
        with self._activity.operation(), self._old_passes.diffs.operation():
            changes = await resource.diff(state, inputs)
        changes = unattended.limited(resource, changes, state, partial(_last_inputs, resource, request), inputs)
        changes.update(new.unknown - set(resource.undiffed_inputs))
        changes.update(wire.exposed(request.olds))
        suffix = "_REPLACE" if changes.replace else ""
        keys = sorted({path.partition("[")[0] for path in changes.paths})
        return DiffReply(
            changes=DiffReply.DIFF_SOME if keys else DiffReply.DIFF_NONE,
            diffs=keys,
            replaces=keys if changes.replace else [],
            deleteBeforeReplace=changes.replace,
            detailedDiff={
                path: provider_pb2.PropertyDiff(kind=DiffKind.Value(kind.upper() + suffix))
                for path, kind in changes.paths.items()
            },
            hasDetailedDiff=True,
        )

    @_rpc
    async def Create(self, request: provider_pb2.CreateRequest) -> provider_pb2.CreateResponse:
        resource = self._resource(request.urn)
        unattended.check_create(resource)
        if request.preview:
            return provider_pb2.CreateResponse(properties=await _preview(resource, None, request.properties))
        state, outputs = await self._apply(request.urn, resource, None, request.properties, "")
        return provider_pb2.CreateResponse(id=resource.id_of(state), properties=outputs)

    @_rpc
    async def Update(self, request: provider_pb2.UpdateRequest) -> provider_pb2.UpdateResponse:
        resource = self._resource(request.urn)
        old = resource.state_model.model_validate(wire.decode(request.olds).known)
        if wire.exposed(request.olds) and not (new := wire.decode(request.news)).unknown:
            # If a value has only become secret, the state is encrypted with no work on the nodes.
            changes = await resource.diff(old, parse(resource.inputs_model, new.known))
            if not changes.paths:
                secret = wire.decode(request.olds).secret
                return provider_pb2.UpdateResponse(properties=_outputs(resource, old, secret))
        if request.preview:
            return provider_pb2.UpdateResponse(properties=await _preview(resource, old, request.news))
        _, outputs = await self._apply(request.urn, resource, old, request.news, request.id)
        return provider_pb2.UpdateResponse(properties=outputs)

    @_rpc
    async def Read(self, request: provider_pb2.ReadRequest) -> provider_pb2.ReadResponse:
        resource, old = self._resource(request.urn), wire.decode(request.properties)
        if not old.known:
            found = await resource.find(request.id)
            inputs = found.model_dump(mode="json", include=set(resource.inputs_model.model_fields), exclude_none=True)
            outputs = _outputs(resource, found, set())
            return provider_pb2.ReadResponse(id=request.id, properties=outputs, inputs=wire.encode(inputs))
        state = await resource.read(resource.state_model.model_validate(old.known))
        if state is None:
            return provider_pb2.ReadResponse()
        outputs = _outputs(resource, state, old.secret)
        return provider_pb2.ReadResponse(id=request.id, properties=outputs, inputs=request.inputs)

    @_rpc
    async def Delete(self, request: provider_pb2.DeleteRequest) -> Empty:
        resource = self._resource(request.urn)
        old = resource.state_model.model_validate(wire.decode(request.properties).known)
        self.session.is_destroy = engine_is_destroying()
        if request.urn not in self._declared:
            unattended.check_delete()
        if not self.session.is_destroy and (removal := await self._pending_removal(request.urn, resource, old)):
            await refuse_if_busy(resource.context, removal)
        await resource.delete(old)
        return Empty()

    async def _pending_removal(self, urn: str, resource: Resource[Any, Any], old: Any) -> PendingRemoval | None:
        # A resource that the program still declares is only being replaced.
        if urn in self._declared or not urn.split("::")[2].endswith(DELETED_BEFORE_NODES):
            return await resource.pending_removal(old)
        if old.access.token in self.session.cluster_tokens:
            return None  # Only a pool is going, and the node set has guarded its nodes.
        from gpufleet.provider.vm.disruption import cluster_removal

        return cluster_removal(resource.context, old.access, old.installer.timeouts)

    async def _apply(
        self, urn: str, resource: Resource[Any, Any], old: Record | None, properties: Struct, resource_id: str
    ) -> tuple[Record, Struct]:
        new = wire.decode(properties)
        try:
            inputs = parse(resource.inputs_model, new.known)
            if old:
                unattended.check_update(resource, old, inputs)
            with self._activity.operation():
                if resource.changes_nodes == "always" or (old and resource.changes_nodes == "on-update"):
                    await self._old_passes.withdraw()
                elif old and resource.retests:
                    await self._old_passes.try_to_withdraw()
                state = await resource.apply(old, inputs)
        except GateError as error:
            await self._hold_gate(urn, error.failing_gates)
            self._old_passes.note_failure()
            raise
        except (Exception, asyncio.CancelledError) as error:
            self._old_passes.note_failure()
            if resource.context.partial_state is None:
                raise
            so_far = resource.context.partial_state()
            outputs = _outputs(resource, so_far, new.secret)
            raise _PartialError(_reason(error), resource_id or resource.id_of(so_far), outputs, properties) from None
        return state, _outputs(resource, state, new.secret)

    async def _hold_gate(self, urn: str, failing_gates: int | None) -> None:
        """Delays a gate's failure, after which the engine starts no other step and accepts no outputs.

        Usually the program has written every output, and the gate waits only until the other failing gates have
        started, so that their errors are shown too. Otherwise an export or another gate is unresolved. The engine
        has no event that tells one that is still deploying from one that depends on this gate and never will resolve,
        so the gate waits until the plugin is idle.
        """
        self._failed_gates += 1
        if self._host and await self._host.hold_gate(urn):
            return
        await self._activity.wait_until_idle(
            GATE_IDLE_SECONDS, or_until=lambda: failing_gates is not None and self._failed_gates >= failing_gates
        )

    def _context(self, urn: str) -> Context:
        return Context(self.session, self.engine.messages(urn))

    def _resource(self, urn: str) -> Resource[Any, Any]:
        return registry.resource(_token(urn))(self._context(urn))


def _token(urn: str) -> str:
    return urn.split("::")[2].rpartition("$")[2]


def _last_inputs(resource: Resource[Any, Any], request: provider_pb2.DiffRequest) -> Record:
    last: Record = parse(resource.inputs_model, wire.decode(request.old_inputs).known)
    return last


def _outputs(resource: Resource[Any, Any], state: Record, secret_inputs: set[str]) -> Struct:
    return wire.encode(state.model_dump(mode="json", round_trip=True), secret_inputs | set(resource.secret_outputs))


def _optional(model: type[Record]) -> set[str]:
    return {name for name, field in model.model_fields.items() if not field.is_required()}


async def _preview(resource: Resource[Any, Any], old: Record | None, properties: Struct) -> Struct:
    new = wire.decode(properties)
    outputs = dict.fromkeys(resource.state_model.model_fields, wire.UNKNOWN) | new.known
    if old:
        outputs |= old.model_dump(mode="json", include=set(resource.stable_outputs))
    if new.unknown <= set(resource.undiffed_inputs) & _optional(resource.inputs_model):
        known = await resource.preview(old, parse(resource.inputs_model, new.known))
        if known:
            outputs |= known.model_dump(mode="json", round_trip=True, include=known.model_fields_set)
    return wire.encode(outputs, new.secret | set(resource.secret_outputs))
