"""ssh and ssh-keyscan between nodes. Nothing is encrypted, but they fail wherever the real ones would."""

import asyncio
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from subprocess import DEVNULL

import asyncssh

from gpufleet_sandbox.nodes.accounts import find_account
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.guest import Guest
from gpufleet_sandbox.nodes.sshd import SSH, authorized_keys, connection_variables

_FAILED = 255
_FLAGS = "46AaCknqTtvxo:i:l:p:F:"
_DEFAULT_KEYS = ("~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519")
_MAX_INCLUDES = 16
Config = dict[str, list[str]]
"""Each keyword's values in the order read. For most keywords the first one wins."""


async def ssh(call: Call) -> int:
    options, words = call.options(_FLAGS, mixed=False, status=_FAILED)
    if not words:
        raise ProgramError("usage: ssh [options] destination [command]", _FAILED)
    later, command = call.options(_FLAGS, args=words[1:], mixed=False, status=_FAILED)
    for flag, values in later.items():
        options.setdefault(flag, []).extend(values)
    user, _, alias = words[0].rpartition("@")
    lines = [*options.all("-o"), *([f"User {user}"] if user else [])]
    for flag, keyword in {"-l": "User", "-p": "Port", "-i": "IdentityFile"}.items():
        lines += [f"{keyword} {shlex.quote(value)}" for value in options.all(flag)]
    config: Config = defaultdict(list)
    paths = options.all("-F") or ["~/.ssh/config", "/etc/ssh/ssh_config"]
    for text in ("\n".join(lines), *(call.files.read(_expand(call, path)) or "" for path in paths)):
        for keyword, value in _config_entries(call, text, alias):
            config[keyword].append(value)

    name, user = _first(config, "hostname", alias).replace("%h", alias), _first(config, "user", call.account.name)
    target = await _connect(call, config, name)
    await _check_host_key(call, config, name, target)
    account, accepted = find_account(target.files, user), authorized_keys(target, user)
    source = call.guest.machine.private_ip
    if (
        not account
        or not accepted
        or all(accepted.validate(key, source, source) is None for key in _keys(call, config))
    ):
        raise ProgramError(f"{user}@{name}: Permission denied (publickey).", _FAILED)
    stdio = (DEVNULL if options.has("-n") else call.stdio[0], call.stdio[1], call.stdio[2])
    process = await target.login(account, " ".join(command) or None, connection_variables(target, source), stdio)
    return await process.wait()


async def ssh_keyscan(call: Call) -> None:
    options, names = call.options("T:p:")
    config: Config = {"port": options.all("-p"), "connecttimeout": options.all("-T") or ["5"]}
    for name in names:
        key = (await _connect(call, config, name)).host_key.export_public_key().decode()
        await call.print(f"# {name}:{SSH} SSH-2.0-OpenSSH_8.9p1", fd=2)
        await call.print(f"{name} {key.strip()}")


def _first(config: Config, keyword: str, default: str) -> str:
    return next(iter(config[keyword]), default)


def _expand(call: Call, path: str) -> str:
    return call.absolute(re.sub(r"^(~|%d)(?=/)", lambda _: call.account.home, path))


def _config_entries(call: Call, text: str, alias: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the settings that apply to `alias`.

    asyncssh's parser would run Include and `Match exec` outside the node.
    """
    applies = True
    for line in text.splitlines():
        if not (entry := re.match(r"\s*(\w+)[\s=]+(.*)", line)):
            continue
        keyword, values = entry[1].lower(), shlex.split(entry[2], comments=True)
        if keyword == "host":
            excluded = any(fnmatch(alias, pattern[1:]) for pattern in values if pattern.startswith("!"))
            applies = not excluded and any(fnmatch(alias, pattern) for pattern in values)
        elif keyword == "match":
            applies = values == ["all"]
        elif applies and keyword == "include" and depth < _MAX_INCLUDES:
            for pattern in values:
                for path in call.files.glob(_expand(call, pattern if pattern[0] in "/~" else f"~/.ssh/{pattern}")):
                    yield from _config_entries(call, call.files.read(path) or "", alias, depth + 1)
        elif applies:
            yield keyword, " ".join(values)


async def read_tcp(call: Call) -> None:
    """Succeed if the address answers on the port, as only an SSH server does unasked."""
    address, port = call.args
    await _connect(call, {"port": [port], "connecttimeout": []}, address)


async def _connect(call: Call, config: Config, name: str) -> Guest:
    target, port = call.resolve(name), _first(config, "port", str(SSH))
    failure = f"ssh: connect to host {name} port {port}"
    if not target and not re.fullmatch(r"[\d.]+", name):
        raise ProgramError(f"ssh: Could not resolve hostname {name}: Name or service not known", _FAILED)
    if not target:
        raise ProgramError(f"{failure}: No route to host", _FAILED)
    if port != str(SSH):
        raise ProgramError(f"{failure}: Connection refused", _FAILED)
    if not call.guest.reaches(target, SSH):
        raise ProgramError(f"{failure}: Connection timed out", _FAILED)
    if target is not call.guest:
        await target.ready()
    if not target.is_reachable:
        # Without ConnectTimeout, the kernel gives up after about two minutes.
        await asyncio.sleep(int(_first(config, "connecttimeout", "130")))
        raise ProgramError(f"{failure}: Connection timed out", _FAILED)
    return target


async def _check_host_key(call: Call, config: Config, name: str, target: Guest) -> None:
    name = _first(config, "hostkeyalias", name)
    user_files = [_expand(call, path) for path in _first(config, "userknownhostsfile", "~/.ssh/known_hosts").split()]
    text = "\n".join(call.files.read(path) or "" for path in (*user_files, "/etc/ssh/ssh_known_hosts"))
    known = asyncssh.import_known_hosts(text).match(name, "", None)[0]
    key = target.host_key.convert_to_public()
    if key in known:
        return
    checking = _first(config, "stricthostkeychecking", "ask").lower()
    if checking not in ("no", "off", "false") and (known or checking != "accept-new"):
        changed = "WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!\n" if known else ""
        raise ProgramError(f"{changed}Host key verification failed.", _FAILED)
    if not known and user_files[0] != "/dev/null":
        call.files.write(user_files[0], f"{name} {key.export_public_key().decode()}", append=True)
    if "-q" not in call.args and _first(config, "loglevel", "info").lower() not in ("quiet", "fatal", "error"):
        await call.print(f"Warning: Permanently added '{name}' (ED25519) to the list of known hosts.", fd=2)


def _keys(call: Call, config: Config) -> Iterator[asyncssh.SSHKey]:
    """Yield the client's public keys, skipping any whose private key others can read."""
    for name in config["identityfile"] or _DEFAULT_KEYS:
        path = call.files.path(_expand(call, name))
        if path.is_file() and not path.stat().st_mode & 0o077:
            with suppress(asyncssh.KeyImportError):
                yield asyncssh.import_private_key(path.read_bytes()).convert_to_public()
