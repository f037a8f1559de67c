"""Runs the scripts on a real kernel, and prints the kernel's answers. It runs in the virtual machine of `.ci/nfs`.

The virtual machine exports a folder over NFS. Each of the two clients has its own network, mount, host name and PID
namespaces, so the server takes the clients for two separate machines.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from scripts import SCRIPTS

LEASE = 10  # The server's lease lasts this many seconds. It is shorter than the default of 90, but acts the same.
# Each kind of mount has its options and the server path that it mounts. In NFS 4, that path is relative to the exported
# folder.
MOUNTS = {"v3": ("vers=3", "/export"), "v4": ("vers=4", "/"), "nolock": ("vers=3,nolock", "/export")}
NUMBERS = {"A": 1, "B": 2}
_SECONDS_BETWEEN_LINES = 0.03  # File times advance only once per kernel tick, so lines run more than a tick apart.
FOLDERS = "mount -t tmpfs run /run; mount -t tmpfs nfs /var/lib/nfs; mkdir /run/rpcbind /var/lib/nfs/sm"


def shell(line):
    subprocess.run(line, shell=True, check=True)


def start_the_server():
    shell(f"""set -e
        ip link set lo up; modprobe -a nfsd nfsv3 nfsv4 veth brd ext4 crc32c_generic
        mkfs.ext4 -q /dev/ram0; mkdir -p /export; mount /dev/ram0 /export; mount -t nfsd nfsd /proc/fs/nfsd
        echo 0 >/proc/sys/fs/leases-enable
        {FOLDERS}; touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab; rpcbind; rpc.statd --no-notify
        exportfs -o rw,sync,no_root_squash,no_subtree_check,fsid=0 '10.0.0.0/16:/export'; rpc.mountd""")
    start_nfsd()


def start_nfsd():
    shell(f"rpc.nfsd --lease-time {LEASE} --grace-time {LEASE} 4")


def start_a_client(name):
    """Sets up a client's namespaces and mounts, and returns the process that runs that client's lines of a script."""
    number, namespaces = NUMBERS[name], ["--net", "--mount", "--uts"]
    starter = subprocess.Popen(
        ["unshare", *namespaces, "--pid", "--fork", "--mount-proc", "sh", "-c", "echo; exec sleep infinity"],
        stdout=subprocess.PIPE,
    )
    starter.stdout.readline()
    first = Path(f"/proc/{starter.pid}/task/{starter.pid}/children").read_text().strip()
    inside = ["nsenter", "--target", first, *namespaces, "--pid"]
    shell(f"""set -e
        ip link add to{name} type veth peer name out netns {first}
        ip address add 10.0.{number}.1/24 dev to{name}; ip link set to{name} up""")
    mounts = (
        f"mkdir -p /mnt/{kind}; mount -t nfs -o {options},nosharecache 10.0.{number}.1:{path} /mnt/{kind}"
        for kind, (options, path) in MOUNTS.items()
    )
    setup = f"""set -e
        hostname client{name}; echo {number * 5000} >/proc/sys/kernel/ns_last_pid
        ip link set lo up; ip address add 10.0.{number}.2/24 dev out; ip link set out up
        {FOLDERS}; rpcbind; rpc.statd --no-notify; {"; ".join(mounts)}"""
    subprocess.run([*inside, "sh", "-c", setup], check=True)
    command = [*inside, sys.executable, Path(__file__).with_name("script_runner.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


class Run:
    """Runs the lines of one script on the two clients, in a new folder of one mount."""

    def __init__(self, clients, mount, folder):
        os.mkdir(f"/export/{folder}")
        self.machines = dict(clients)
        for name, machine in clients.items():
            print(f"/mnt/{mount}/{folder}", file=machine.stdin)
            self._call(name, "listing()")

    def answer(self, line):
        time.sleep(_SECONDS_BETWEEN_LINES)
        if call := re.fullmatch(r"(twice )?(\w): (.*)", line):
            return self._call(call[2], call[3], is_sent_twice=bool(call[1]))
        verb, word = line.split()
        if verb == "wait":
            time.sleep(float(word))
        elif verb == "kill":
            self._call(word, "kill(getpid(), 9)")
            del self.machines[word]
        elif verb == "partition":
            shell(f"ip link set to{word} down")
            time.sleep(3 * LEASE)
        else:
            shell(f"ip link set to{word} up")
        return ""

    def close(self):
        for name in self.machines:
            self._call(name, "")

    def _call(self, name, code, *, is_sent_twice=False):
        neighbour = f"10.0.{NUMBERS[name]}.2 dev to{name}"
        if is_sent_twice:
            # A wrong hardware address for the client keeps the server's reply from reaching it.
            shell(f"ip neighbour replace {neighbour} lladdr 02:00:00:00:00:99 nud permanent")
        print(code, file=self.machines[name].stdin)
        if is_sent_twice:
            # The server runs the request, and restarts before its reply has got through, so the client sends it again.
            time.sleep(2)
            # With no orphaned sockets allowed, the closed socket drops its unsent reply, as in a real restart.
            shell("echo 0 >/proc/sys/net/ipv4/tcp_max_orphans; rpc.nfsd 0")
            start_nfsd()
            shell(f"ip neighbour delete {neighbour}")
        return self.machines[name].stdout.readline().strip()


def main(pattern):
    start_the_server()
    clients = {name: start_a_client(name) for name in NUMBERS}
    time.sleep(LEASE + 2)  # Wait out the server's grace period, in which it grants no new locks.
    runs = [(name, mount) for name, script in SCRIPTS.items() for mount in script.mounts if re.search(pattern, name)]
    # The scripts that send a request twice run last, since they restart the server.
    for number, (name, mount) in enumerate(sorted(runs, key=lambda each: "twice " in SCRIPTS[each[0]].text)):
        run = Run(clients, mount, number)
        answers = [f"{line} -> {answer}" if (answer := run.answer(line)) else line for line in SCRIPTS[name].lines]
        run.close()
        print("answers", json.dumps([name, mount, answers]), flush=True)
    print("all scripts have run on", os.uname().release)


if __name__ == "__main__":
    main(*sys.argv[1:])
