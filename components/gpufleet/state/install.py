"""What decides whether software may be installed on a node."""

from gpufleet.clouds.model import Record
from gpufleet.spec.node_controls import Timeouts


class InstallSettings(Record):
    """The default allows nothing to be installed."""

    token: str = ""
    cloud_names: dict[str, str] = {}
    """Each node's VM name in the cloud."""
    timeouts: Timeouts = Timeouts()
    image: str | None = None
    """The user's image for the tests."""

    def was_created(self, node: str) -> bool:
        """Returns whether gpufleet created the node's VM. Adopted VMs keep the software that they have."""
        return node in self.cloud_names and self.cloud_names[node].endswith(self.token)
