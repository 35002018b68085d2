"""The cloud, project and location of a cluster."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, model_validator

from gpufleet.spec.base import AnyCase, Late, Spec
from gpufleet.spec.text import Id
from gpufleet.spec.traits import CLOUDS

if TYPE_CHECKING:
    CloudName = str
else:
    CloudName = Annotated[Literal[CLOUDS], AnyCase]


class CloudSpec(Spec):
    """A cloud's name, or a mapping. Anything left out is chosen at the first deploy, and then kept."""

    name: CloudName
    """The cloud's name."""
    project: Late[Id] | None = None
    """A Crusoe or Nebius project, or a Yandex folder. The default is the one that the credentials name."""
    location: Late[Annotated[Id, AnyCase]] | None = None
    """A Crusoe location, Nebius region or Yandex zone. The default is one with room for all the nodes."""
    fabric: Late[Id] | None = None
    """The InfiniBand network, by id or name."""
    partition: Late[Id] | None = None
    """An existing partition (on Nebius and Yandex, a GPU cluster) to join, by id or name. It is never deleted."""
    nvlink_domain: Late[Id] | None = Field(None, exclude_if=lambda domain: domain is None)
    """For GB200 and GB300: the id of a Crusoe NVLink domain, or of an existing Nebius NVL instance group."""
    subnet: Late[Id] | None = None
    """The id of an existing subnet, in place of a network of the cluster's own."""
    accept_open_subnet: bool = False
    """Uses `subnet` even if its firewall lets in more than `allow_from`."""
    reservation: Late[Id] | None = None
    """The id of the reservation that the nodes must come from."""
    reservation_overflow: bool = False
    """Lets nodes that the reservation has no room for be billed on demand."""

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | None) else value
