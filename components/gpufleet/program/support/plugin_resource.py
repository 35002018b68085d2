"""Declares the plugin's resources and calls its functions, with field names that mypy checks.

Inputs are a model from state/, built with `model_construct`. Outputs are read from `resource.state`:

    network = PluginResource(tokens.NETWORK, name, NetworkInputs.model_construct(site=claim.state.site, ...), ...)
    cidr: Output[str] = output(network.state.network.cidr)
"""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar, cast, overload

import pulumi
from pydantic import BaseModel

from gpufleet.clouds.model import Record
from gpufleet.program.support.stack_outputs import stack_outputs
from gpufleet.state.functions import ERROR, Arguments, Function, Result
from gpufleet.state.gate import PROGRAM_PORT

T = TypeVar("T")
State = TypeVar("State", bound=Record)
Model = TypeVar("Model", bound=BaseModel)
Primitive = TypeVar("Primitive", bound=str | bool | dict[str, str])


class PluginResource(pulumi.CustomResource, Generic[State]):
    def __init__(
        self, token: str, name: str, inputs: Record, state_model: type[State], opts: pulumi.ResourceOptions
    ) -> None:
        port = {PROGRAM_PORT: stack_outputs().port} if is_live() else {}
        # The SDK makes an Output for each key, and sends only those that are not None.
        super().__init__(token, name, dict.fromkeys(state_model.model_fields) | plain(inputs) | port, opts)

    @property
    def state(self) -> State:
        """References to the outputs, typed as their values. Give one to another resource's inputs, or to `output`."""
        return cast(State, _Reference(vars(self)))


class _Reference:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, key: str) -> "_Reference":
        return _Reference(self._target[key])

    __getattr__ = __getitem__

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a resource's state has no value yet: use output(...).apply(...)")

    __bool__ = __iter__ = __str__ = __eq__ = _refuse


def child(
    parent: pulumi.Resource,
    token: str,
    name: str,
    inputs: Record,
    state_model: type[State],
    depends_on: Sequence[pulumi.Resource] = (),
) -> PluginResource[State]:
    options = pulumi.ResourceOptions(parent=parent, depends_on=list(depends_on))
    return PluginResource(token, name, inputs, state_model, options)


def invoke(
    function: Function[Arguments, Result], arguments: Arguments, opts: pulumi.InvokeOptions | None
) -> pulumi.Output[Result]:
    def checked(result: Any) -> Result:
        if result and ERROR in result:
            raise pulumi.RunError(result[ERROR])
        return cast(Result, result)

    return pulumi.runtime.invoke_output(function, plain(arguments) | {ERROR: True}, opts).apply(checked)


@overload
def output(reference: Primitive) -> pulumi.Output[Primitive]: ...
@overload
def output(reference: object) -> pulumi.Output[Any]: ...
def output(reference: object) -> pulumi.Output[Any]:
    """Returns the Output for a field of `resource.state`. A model arrives as a dict, and a number as a float."""
    found: pulumi.Output[Any] = cast(_Reference, reference)._target
    return found


@overload
def late(value: pulumi.Output[T]) -> T: ...
@overload
def late(value: pulumi.Output[T] | None) -> T | None: ...
@overload
def late(value: tuple[T | pulumi.Output[T], ...]) -> tuple[T, ...]: ...
@overload
def late(value: dict[str, T | pulumi.Output[T]]) -> dict[str, T]: ...
@overload
def late(value: T | pulumi.Output[T]) -> T: ...
def late(value: Any) -> Any:
    """Types an Output as its value, so that it can be an input. It changes nothing."""
    return value


def if_set(value: T | None) -> T:
    """Types an input that may be None. It is then not sent, and the plugin uses the field's default."""
    return cast(T, value)


def secret(value: T) -> T:
    """Marks an input as secret."""
    return value if value is None else cast(T, pulumi.Output.secret(plain(value)))


def subset(model: type[Model], source: BaseModel) -> Model:
    """Returns the part of `source` that one of its base models describes."""
    return model.model_construct(**{name: getattr(source, name) for name in model.model_fields})


def plain(value: Any) -> Any:
    """Converts models to the lists and dicts that Pulumi sends. Outputs inside stay as they are.

    Of a state model, only the fields that were set are sent, so a new field with a default changes no stack's inputs.
    """
    if isinstance(value, _Reference):
        return output(value)
    if isinstance(value, Record):
        value = {name: item for name, item in value if name in value.model_fields_set}
    elif isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def is_live() -> bool:
    """Returns whether this is a real `up`. The engine does not tell a provider's Diff, so resources are told."""
    return not pulumi.runtime.is_dry_run()
