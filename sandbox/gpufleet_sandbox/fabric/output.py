"""The output of a run, as nccl-tests 2.19.6 prints it."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from gpufleet_sandbox.fabric.log import FAILS_BEFORE_DEVICE_LIST, error_lines, nccl_lines, pid_of
from gpufleet_sandbox.fabric.runs import SPLIT_BY_RANK, Row, Run

MARK = "# simulated by gpufleet-sandbox"
_HEADINGS = """\
#
#                                                              out-of-place                       in-place          
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong 
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)         \
"""  # noqa: W291


def render(run: Run, debug: bool = True) -> str:
    """Return a run's output. With `debug`, include what NCCL_DEBUG=INFO adds."""
    return render_with(run, [line for _, line in nccl_lines(run, "INFO" if debug else "")])


def render_with(run: Run, debug_lines: Iterable[str], gpus_per_process: int = 1) -> str:
    return "".join(f"{line}\n" for line in _lines(run, debug_lines, gpus_per_process))


def average_busbw(run: Run) -> float:
    return fmean(row.busbw for row in run.rows + run.in_place) if run.rows else 0.0


def _lines(run: Run, debug_lines: Iterable[str], gpus_per_process: int) -> Iterator[str]:
    test, cause = run.test, run.failure and run.failure.cause
    yield MARK
    if cause == "unreachable":
        yield from error_lines(run)
        return
    sizes = test.sizes or (0,)
    factor = sizes[1] // sizes[0] if len(sizes) > 1 and sizes[0] else 2
    step = f"{factor}(factor)" if factor > 1 else f"{sizes[1] - sizes[0]}(bytes)"
    yield "# nccl-tests version 2.19.6 nccl-headers=23004 nccl-library=23004"
    yield f"# Collective test starting: {test.collective}_perf"
    yield (
        f"# nThread 1 nGpus {gpus_per_process} minBytes {sizes[0]} maxBytes {sizes[-1]} step: {step} "
        f"warmup iters: {test.warmups} iters: {test.iterations} agg iters: 1 validation: {test.checks} graph: 0 "
        "unalign: 0"
    )
    yield "#\n# Using devices"
    if cause not in FAILS_BEFORE_DEVICE_LIST:
        yield from _devices(run, gpus_per_process)
    if run.size_limit:
        yield f"#\n# Reducing maxBytes to {run.size_limit} due to memory limitation"
    yield from debug_lines
    if cause:
        yield from error_lines(run)
        return
    yield _HEADINGS
    yield from (_row(run, *pair) for pair in zip(run.rows, run.in_place, strict=True))
    wrong = sum(row.wrong > 0 for row in run.rows + run.in_place)
    yield f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
    yield f"# Avg bus bandwidth    : {average_busbw(run):g} "
    yield f"#\n# Collective test concluded: {test.collective}_perf\n#\n"


def _devices(run: Run, gpus_per_process: int) -> Iterator[str]:
    colour = {rank: colour for colour, group in enumerate(run.groups) for rank in group}
    for number, rank in enumerate(run.ranks):
        product = rank.member.host.model.product
        yield (
            f"#  Rank {number:2} Group {colour[number]:2} Pid {pid_of(number // gpus_per_process):6} "
            f"on {rank.member.hostname:>10} device {rank.device:2} [{rank.gpu.address[:-2]}] {product}"
        )


def _row(run: Run, out_of_place: Row, in_place: Row) -> str:
    test = run.test
    shared = test.collective in SPLIT_BY_RANK
    count = out_of_place.size // test.element_bytes // (len(run.groups[0]) if shared else 1)
    operation = "none" if test.collective in ("all_gather", "alltoall", "broadcast") else test.operation
    root = 0 if test.collective in ("broadcast", "reduce") else -1
    checks_in_place = test.checks > 0 and test.collective not in ("alltoall", "sendrecv")
    lead = f"{out_of_place.size:12}  {count:12}  {test.datatype:>8}  {operation:>6}  {root:6}"
    return lead + _columns(out_of_place, test.checks > 0) + _columns(in_place, checks_in_place)


def _columns(row: Row, checked: bool) -> str:
    check = f"{row.wrong:6g}" if checked else "  N/A"
    return f"  {_fit_number(row.seconds * 1e6, 7)}  {_fit_number(row.algbw, 6)}  {_fit_number(row.busbw, 6)}  {check}"


def _fit_number(value: float, width: int) -> str:
    """Format a number for its column, dropping decimals and then switching to scientific notation."""
    forms = (f"{value:{width}{form}}" for form in (".2f", ".1f", ".0f", ".1e"))
    return next((text for text in forms if len(text) <= width), f"{value:.0e}")
