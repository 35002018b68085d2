"""`gpufleet watch`: check nodes without end."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli import repair_options
from gpufleet.cli import target_options as shared
from gpufleet.cli.options import StackOption, positive
from gpufleet.errors import GpufleetError

_ONCE_SECONDS = 10


def command(
    context: typer.Context,
    hosts: Annotated[list[str] | None, typer.Argument(metavar="[HOST]...", help="As [USER@]HOST[:PORT].")] = None,
    hostfile: shared.Hostfile = None,
    stack: StackOption = None,
    cluster: shared.Cluster = None,
    pool: shared.Pool = None,
    kubeconfig: shared.Kubeconfig = None,
    selector: shared.Selector = None,
    namespace: shared.Namespace = None,
    slurm: shared.Slurm = False,
    partition: shared.Partition = None,
    account: shared.Account = None,
    nodelist: shared.NodeList = None,
    local: Annotated[bool, typer.Option("--local", help="This machine.")] = False,
    only: shared.Only = None,
    once: Annotated[bool, typer.Option("--once", help="Check once, and exit with the verdict.")] = False,
    watch: Annotated[
        float | None, typer.Option(callback=positive, help="Seconds of counters, with --once: 10.")
    ] = None,
    retest: Annotated[str | None, typer.Option(metavar="AGE", help="Test idle nodes this often, such as 24h.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, max=1024, help="GPUs that a node should have.")] = None,
    nics_per_node: Annotated[int | None, typer.Option(min=0, max=1024, help="RDMA NICs a node; 0 for none.")] = None,
    nic_gbps: Annotated[float | None, typer.Option(callback=positive, help="One NIC's line rate, in Gb/s.")] = None,
    timeout: Annotated[float | None, typer.Option(callback=positive, help="Seconds until a driver hangs: 120.")] = None,
    container_image: Annotated[str | None, typer.Option(help="For the pods, and for --retest.")] = None,
    metrics: Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus, on loopback.")] = None,
    notify: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An Apprise URL. GPUFLEET_NOTIFY keeps it out of `ps`.")
    ] = None,
    notify_file: Annotated[Path | None, typer.Option(help="A file of Apprise URLs, one a line.")] = None,
    repair: repair_options.Repair = False,
    daily_limit: repair_options.DailyLimit = None,
    bug_report: repair_options.BugReport = False,
    history_file: shared.HistoryFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --once, print the result as JSON.")] = False,
) -> None:
    """Run the host checks without end and with no GPU work, on busy nodes too, and keep incidents.

    With no target, it watches every cluster of the selected stack.
    --once exits 0 if nothing is wrong, 1 on a failure, 2 on bad usage, 3 if a node is missing or could not be read.
    """
    if not once and (flag := "--watch" if watch else "--json" if as_json else None):
        raise GpufleetError(f"{flag} is for --once. `gpufleet history --json` prints the events of a running watch.")
    if once and metrics is not None:
        raise GpufleetError("--metrics: --once ends before Prometheus can scrape it. Leave out one of them.")
    if any("://" in host for host in hosts or ()):
        raise GpufleetError("a URL was given as a host. Each needs a --notify of its own.")
    repair_options.check_watch_options(context.params)

    from gpufleet.cli import running, watch_output, watching
    from gpufleet.findings.model import exit_code
    from gpufleet.history.store import History
    from gpufleet.targets.history_path import group_name, history_path
    from gpufleet.watch.notifier import Notifier
    from gpufleet.watch.once import result_of
    from gpufleet.watch.receivers import read_receivers
    from gpufleet.watch.view import Observer
    from gpufleet.watch.watcher import Watcher

    receivers = read_receivers(notify or (), notify_file)
    retest_seconds = watching.retest_seconds(retest, repairs=repair)
    selected = watching.Subjects(context.params)
    subjects, read_stack = selected.first, selected.read if selected.stack else None
    groups, warn = {group_name(subject.selection) for subject in subjects}, running.Console().warn
    with ExitStack() as resources:
        history = resources.enter_context(History(history_path(subjects[0].selection, history_file)))
        notifiers = [Notifier(receiver, history, groups, warn) for receiver in receivers]
        observers: list[Observer] = [*notifiers]
        if metrics is not None:
            from gpufleet.watch.metrics import Metrics

            observers.append(resources.enter_context(Metrics(metrics, history, notifiers)))
        if sys.stdout.isatty() and not once:
            from rich.console import Console

            from gpufleet.watch.live_map import LiveMap

            observers.append(LiveMap(history, Console()))
        else:
            observers.append(watch_output.EventLines(history, groups, to_stderr=as_json))
        if repair:
            from gpufleet.cli.repairing import watch_repairer

            selections, folder = [it.selection for it in subjects], repair_options.bug_report_folder(wanted=bug_report)
            observers.append(watch_repairer(selections, groups, history, selected.stack, daily_limit, folder))
        watcher = Watcher(subjects, history, observers, warn, read_stack, retest_seconds, groups)
        try:
            views = running.until_stopped(lambda: watcher.run((watch or _ONCE_SECONDS) if once else None))
        except typer.Exit:
            # A signal is how a watch ends. A check that it cuts short has no verdict.
            if once:
                raise
            return
    # A stack may be stopped, or scaled to nothing.
    result = result_of(views, may_be_empty=read_stack is not None)
    if as_json:
        typer.echo(result.model_dump_json(include={"verdict", "bad_nodes", "findings"}, indent=2))
    else:
        watch_output.show_result(result, views)
    raise typer.Exit(exit_code(result.verdict))
