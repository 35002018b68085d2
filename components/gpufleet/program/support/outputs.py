"""Combines and waits for Outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from types import SimpleNamespace
from typing import Any, TypeVar

import pulumi

T = TypeVar("T")


def apply_to(function: Callable[..., T], *outputs: pulumi.Output[Any]) -> pulumi.Output[T]:
    """Calls `function` with the values. `Output.all` would wrap each nested one, which takes seconds at 1,024 nodes."""
    boxes = [output.apply(lambda value: SimpleNamespace(value=value)) for output in outputs]
    return pulumi.Output.all(*boxes).apply(lambda found: function(*(box.value for box in found)))


def by_field(fields: Mapping[str, pulumi.Output[Any]]) -> pulumi.Output[Any]:
    """Joins Outputs into one of a dict, which is secret if any of them is."""
    return apply_to(lambda *values: dict(zip(fields, values, strict=True)), *fields.values())


def concatenated(lists: Sequence[pulumi.Output[list[T]]]) -> pulumi.Output[list[T]]:
    return apply_to(lambda *found: [item for items in found for item in items], *lists)


def json_digest(value: Any, *, sort_keys: bool = False) -> pulumi.Output[str]:
    """Returns a short hash of a value that may hold Outputs. Stacks store it, so it must not change."""
    text = pulumi.Output.json_dumps(value, sort_keys=sort_keys)
    return text.apply(lambda found: sha256(found.encode()).hexdigest()[:16])


def resolved(*inputs: pulumi.Input[Any]) -> pulumi.Output[bool]:
    """Resolves to True once every Output in the inputs has resolved."""
    signals = (leaf.apply(lambda _: True) if isinstance(leaf, pulumi.Output) else leaf for leaf in leaves(inputs))
    return pulumi.Output.all(*signals).apply(lambda _: True)


def leaves(value: Any) -> Iterator[Any]:
    """Yields the values inside nested lists and mappings."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


@contextmanager
def deferred() -> Iterator[tuple[pulumi.Output[bool], list[Any]]]:
    """Yields an Output and a list to fill. The Output resolves once everything in the list has.

    It lets a gate wait for outputs that are declared after the gate.
    """
    output: pulumi.Output[Any]
    output, resolve = pulumi.deferred_output()
    awaited: list[Any] = []
    try:
        yield output, awaited
    finally:
        # After an error too, or Pulumi would wait for it forever.
        resolve(resolved(awaited))


def known_or(value: Any, fallback: Any = None) -> Any:
    """Replaces an unknown value with `fallback`.

    An `apply` on an unknown value does not run, and a preview would show the resources that it declares as deleted.
    """

    async def known() -> Any:
        found = await value.future()
        return fallback if found is None else found

    return pulumi.Output.from_input(known()) if isinstance(value, pulumi.Output) else value
