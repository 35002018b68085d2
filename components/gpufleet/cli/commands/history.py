"""`gpufleet history`: what happened to a target's nodes."""

from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli import target_options as shared
from gpufleet.cli.options import StackOption
from gpufleet.errors import GpufleetError


def command(
    context: typer.Context,
    node: Annotated[str | None, typer.Argument(help="Only this node, by name or cloud id.")] = None,
    stack: StackOption = None,
    hosts: shared.Hosts = None,
    hostfile: shared.Hostfile = None,
    kubeconfig: shared.Kubeconfig = None,
    selector: shared.Selector = None,
    slurm: shared.Slurm = False,
    partition: shared.Partition = None,
    nodelist: shared.NodeList = None,
    local: shared.Local = False,
    history: shared.HistoryFile = None,
    since: Annotated[str | None, typer.Option(help="An age, such as 12h or 7d, or a UTC date or time.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the timeline to this file, as a page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")] = False,
) -> None:
    """Print a target's incidents, tests and repairs, and name repeat offenders.

    It reads the file that `watch`, `repair` and `validate` write on this machine, and contacts no node.
    """
    from pydantic_core import to_json

    from gpufleet.cli.display import write_html
    from gpufleet.cli.history_output import find_history, parse_since, show_history
    from gpufleet.health.report.page import render_timeline
    from gpufleet.history.store import History
    from gpufleet.history.timeline import timeline_of

    path = find_history(context.params)
    if not path.exists():
        raise GpufleetError(
            f"there is no history in {path}. `gpufleet validate`, `watch` and `repair` start one, and `up` does not. "
            "For another user's, give --history FILE."
        )
    if html and html.resolve() == path.resolve():
        raise GpufleetError(f"--html: {html} is the history itself. Give another file.")
    with History(path, read_only=True) as store:
        now = store.now()
        start = None if since is None else parse_since(since, now)
        incidents, events = store.incidents(node=node, since=start), store.events(node=node, since=start)
        offenders = [it for it in store.repeat_offenders() if node in (None, it.node, it.node_id)]
    if html:
        title = f"History of {node}" if node else "History"
        write_html(render_timeline(title, timeline_of(now, incidents, events, offenders)), html)
    if as_json:
        whole = {"file": path, "incidents": incidents, "events": events, "repeat_offenders": offenders}
        typer.echo(to_json(whole, indent=2))
    else:
        show_history(incidents, events, offenders, every_event=bool(since or node))
