"""When a repair stops and asks for a person."""

from datetime import timedelta

from gpufleet.repair.cures import Diagnosis, row_of
from gpufleet.repair.model import Case
from gpufleet.wording import counted, name_list

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
START = "start-"
"""Begins the label of a reboot that only starts a stopped VM, which says nothing against its host."""
MOST_STARTS = 3
PORTS_OF_A_SWITCH = 3
"""So many nodes with a network fault at once point to the fabric."""


def not_the_nodes_fault(case: Case, diagnosis: Diagnosis) -> str | None:
    """Says why no change to this node would help. It is then not even drained."""
    cause = diagnosis.cause
    if diagnosis.cure == "fabric":
        return f"The fault is the fabric's. {cause.remedy}"
    if diagnosis.cure == "two-suspects":
        return f"The evidence leaves two suspects. {cause.remedy}"
    if not cause.node:
        return f"The failure names no node. {cause.remedy}"
    if case.settings.attended:
        return None
    found = [(it.node, finding) for it in case.others for finding in it.findings]
    if any(node is None and finding.code == cause.code for node, finding in found):
        return f"The fault may be the fabric's or the cluster's: {cause.code} has struck many nodes at once."
    if row_of(cause).on_network:
        if shared := [finding for _, finding in found if row_of(finding).repair == "fabric"]:
            return f"The fault may be the fabric's, which has an incident of its own ({shared[0].code})."
        peers = {node for node, finding in found if node and row_of(finding).on_network}
        if len(peers) + 1 >= PORTS_OF_A_SWITCH:
            return f"The fault may be the fabric's: {name_list(sorted(peers))} have network faults too."
    alike = {node for node, finding in found if node and finding.code == cause.code}
    if alike and 0 < case.reading.group_size < 2 * (len(alike) + 1):
        return f"{len(alike) + 1} of {case.reading.group_size} nodes have {cause.code}, which points to a shared cause."
    return None


def replacement_failed(case: Case) -> bool:
    """Whether this VM is a replacement that has not passed. A person's request allows one more."""
    reading, order = case.reading, case.journal.order
    if order and order.action == "replace" and order.node_id != reading.node_id:
        return True
    # A VM that is stopped or deleted shows no fault of its own, and may have lost its id in the stack.
    is_excused = reading.proven or reading.has_lost_its_pass or reading.power != "running"
    if case.settings.attended or is_excused or not (reading.own_repairs and reading.is_tested_by_deploys):
        return False
    last = reading.own_repairs[-1]
    return last.action == "replace" and case.now - last.at < DAY


def keeps_stopping(case: Case) -> str | None:
    """A VM that the cloud, or a person, stops again and again is not started again."""
    own = (it for it in case.reading.own_repairs if it.node_id == case.reading.node_id)
    recent = [it for it in own if it.label.startswith(START) and case.now - it.at < HOUR]
    if case.reading.power == "stopped" and len(recent) >= MOST_STARTS and not case.settings.attended:
        return f"Its VM has stopped again, after {len(recent)} starts within an hour."
    return None


def may_not_replace(case: Case) -> str | None:
    """Says why the node may not be replaced. Every watcher counts the day's replacements from the stack's state."""
    reading = case.reading
    if not reading.can_replace and reading.power != "deleted":
        return "It needs replacing, and its cloud cannot remove a chosen node of a group. Ask the cloud's support."
    if case.settings.attended:
        return None
    if reading.protected:
        return "It needs replacing, and the cluster has `protect`."
    limit = max(1, reading.cluster_size // 10) if case.settings.daily_limit is None else case.settings.daily_limit
    gone = [it for it in reading.repairs if it.action == "replace" and it.unattended and case.now - it.at < DAY]
    if len(gone) >= limit:
        return f"It needs replacing, and the limit of {counted(limit, 'replacement')} within a day is used up."
    return None
