"""Finds out whether a log is a training job's, and which host each of its ranks ran on."""

import re

from gpufleet.nccl.parse.log import JobLog, Trace
from gpufleet.wording import printable

_HOST = r"[A-Za-z][\w.-]{0,252}"
# pdsh, and so DeepSpeed, puts the host in front. kubectl --prefix puts the pod, whose name is its host name.
_RANK = re.compile(rf"(?:^({_HOST}): +|^\[pod/({_HOST})/[\w-]+\] )?\[rank(\d{{1,7}})\]:").search
_COMMUNICATOR = re.compile(r"comm \w+ rank (\d{1,7}) n[Rr]anks (\d{1,7})").search
# torchrun ends with a list of the ranks that failed.
_SUMMARY = re.compile(rf"  (?:host +: ({_HOST})|rank +: (\d{{1,7}}) \(local_rank)").search
_OF_A_JOB = re.compile(r"ProcessGroupNCCL|torch[./]distributed|Traceback \(most recent call last").search
_UNPLACED = "rank "


class JobReader:
    def __init__(self) -> None:
        self._is_job = False
        self._hosts: dict[int, str] = {}
        self._world: dict[int, str] = {}
        """The hosts of the largest communicator, whose ranks are the job's own."""
        self._world_size = 0
        self._listed_host = ""

    def read_debug_line(self, message: str, host: str) -> None:
        if host and (found := _COMMUNICATOR(message)):
            if (size := int(found[2])) > self._world_size:
                self._world, self._world_size = {}, size
            if size == self._world_size:
                self._world.setdefault(int(found[1]), host)

    def origin(self, line: str, host: str) -> str:
        """Returns who printed the line: a host, a rank that `place_ranks` will replace, or nothing."""
        if "[rank" in line and (found := _RANK(line)):
            self._is_job = True
            if host := host or found[1] or found[2] or "":
                self._hosts[int(found[3])] = host
            return f"{_UNPLACED}{found[3]}"
        if " : " in line and (found := _SUMMARY(line)):
            if found[2] and self._listed_host:
                self._hosts[int(found[2])] = self._listed_host
            # It looks the name up, and where /etc/hosts has it on the loopback line, that gives `localhost`.
            self._listed_host = "" if (found[1] or "").partition(".")[0] == "localhost" else found[1] or ""
        elif not self._is_job and ("torch" in line or "Group" in line or "Traceback" in line):
            self._is_job = bool(_OF_A_JOB(line))
        return host

    def place_ranks(self, trace: Trace, named_hosts: set[str]) -> JobLog | None:
        """Replaces the ranks in the trace with their hosts, where the log shows them."""
        # NCCL cuts a name at its first dot, and torchrun does not.
        short = {rank: name for rank, host in self._hosts.items() if (name := host.partition(".")[0]) in named_hosts}
        hosts, first_ranks = self._world | self._hosts | short, {}

        def placed(origin: str) -> str:
            return hosts.get(int(origin.removeprefix(_UNPLACED)), "") if origin.startswith(_UNPLACED) else origin

        for group in trace.line_groups.values():
            if (first := next(iter(group.hosts), "")).startswith(_UNPLACED):
                first_ranks[group.code] = int(first.removeprefix(_UNPLACED))
            group.hosts = dict.fromkeys(map(placed, group.hosts))
        everyone = sorted(map(printable, {*named_hosts, *hosts.values()} - {""}), key=lambda host: (len(host), host))
        return JobLog(tuple(everyone), first_ranks) if self._is_job else None
