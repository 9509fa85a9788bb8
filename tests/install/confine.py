#!/usr/bin/env python3
"""Runs a command as an ordinary user, under the system call filters of a systemd unit and of a container's profile.

A call that either filter leaves out kills the process, so that none can fail unnoticed.
"""

import argparse
import ctypes
import json
import os
import pwd
import resource
import signal
import subprocess
from pathlib import Path
from typing import Any

ALLOW, ERRNO, KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
COMPARISONS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}

Rule = dict[str, Any]

libseccomp = ctypes.CDLL("libseccomp.so.2")
libseccomp.seccomp_init.restype = ctypes.c_void_p


class Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def expand(name: str) -> set[str]:
    """The calls in one of systemd's groups."""
    if not name.startswith("@"):
        return {name}
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
    members = [line.strip() for line in listing.splitlines()[1:] if line.strip() and "#" not in line]
    return set().union(*map(expand, members))


def rules_of_unit(unit: Path) -> list[Rule]:
    allowed: set[str] = set()
    for line in unit.read_text().splitlines():
        key, _, value = line.partition("=")
        if key == "SystemCallFilter":
            calls = set().union(*map(expand, value.removeprefix("~").split()))
            allowed = allowed - calls if value.startswith("~") else allowed | calls
    # systemd also passes over those that libseccomp does not know.
    known = [name for name in allowed if libseccomp.seccomp_syscall_resolve_name(name.encode()) != -1]
    return [{"names": known, "action": "SCMP_ACT_ALLOW"}]


def compile_filter(rules: list[Rule]) -> ctypes.c_void_p:
    context = ctypes.c_void_p(libseccomp.seccomp_init(ctypes.c_uint32(KILL_PROCESS)))
    for rule in rules:
        action = {"SCMP_ACT_ALLOW": ALLOW, "SCMP_ACT_ERRNO": ERRNO | rule.get("errnoRet", 1)}[rule["action"]]
        tests = [
            Comparison(test["index"], COMPARISONS[test["op"]], test["value"], test.get("valueTwo", 0))
            for test in rule.get("args", [])
        ]
        for name in rule["names"]:
            number = libseccomp.seccomp_syscall_resolve_name(name.encode())
            array = (Comparison * len(tests))(*tests)
            if libseccomp.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(tests), array):
                raise SystemExit(f"libseccomp refuses the rule for {name}")
    return context


def become(user: str) -> None:
    """With the limits of a stock login."""
    account = pwd.getpwnam(user)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--user", default="nobody", help="whom root becomes")
    parser.add_argument("unit", type=Path)
    parser.add_argument("profile", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    # Loading the second takes one more call, which it then forbids.
    filters = [
        compile_filter([*rules_of_unit(arguments.unit), {"names": ["seccomp"], "action": "SCMP_ACT_ALLOW"}]),
        compile_filter(json.loads(arguments.profile.read_text())["syscalls"]),
    ]
    if os.geteuid() == 0:
        become(arguments.user)
    # Python ignores it, and the command would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if any(libseccomp.seccomp_load(context) for context in filters):
        raise SystemExit("the kernel refuses a filter")
    os.execv(arguments.command[0], arguments.command)


if __name__ == "__main__":
    main()
