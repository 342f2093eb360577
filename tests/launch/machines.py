"""Machines: network namespaces joined by a switch, and cut off from everything else.

Each one's first interface leads nowhere, and has the same address on both, as Docker's bridge does.
"""

import getpass
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

ROOT = os.getuid() == 0
TOOLS = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


@dataclass(frozen=True)
class Namespace:
    holder: int

    def command(self, *words):
        as_root = [] if ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.holder}", "--net", "--uts", *as_root, *map(str, words)]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True, env=TOOLS)


@dataclass(frozen=True)
class Machine(Namespace):
    address: str
    switch: Namespace

    def cut_link(self):
        """The switch drops its packets, and tells neither end."""
        self.switch.shell(f"ip link set port{self.holder} nomaster")

    def mend_link(self):
        self.switch.shell(f"ip link set port{self.holder} master switch")

    def processes(self):
        """All that were started on it, and their descendants."""
        network, found = os.readlink(f"/proc/{self.holder}/ns/net"), []
        assert network != os.readlink("/proc/self/ns/net")
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return [each for each in found if each.pid != self.holder]

    def kill(self):
        while processes := self.processes():
            for each in processes:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def two_machines():
    return network_of(2)


@contextmanager
def network_of(size):
    with ExitStack() as stack:

        def hold(*unshare):
            """The namespace lasts until this process closes the pipe, or dies."""
            command = [*unshare, "--net", "--uts", "sh", "-c", "echo ready; exec cat"]
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout.readline(), "this test needs to make network namespaces"
            return holder.pid

        switch = Namespace(hold("unshare", *([] if ROOT else ["--map-root-user"])))
        switch.shell("ip link add switch up type bridge")
        machines = [
            Machine(hold(*switch.command("unshare")), f"10.77.0.{number + 1}", switch)
            for number in range(size)
        ]
        for each in machines:
            each.shell("ip link add bridge0 type veth peer name bridge1")
            each.shell("ip addr add 172.17.0.1/16 dev bridge0; ip link set bridge0 up")
            port = f"port{each.holder}"
            switch.shell(f"ip link add {port} up type veth peer name cable netns {each.holder}")
            each.mend_link()
            each.shell(f"ip addr add {each.address}/24 dev cable")
            each.shell("ip link set lo up; ip link set cable up")
            each.shell(f"hostname {each.address}")  # As on a cluster, its name resolves to it.
        yield machines


@contextmanager
def ssh_server(machine, folder):
    """Yields an environment whose `ssh` can log in to `machine`, with keys made for the purpose."""
    key, config = folder / "key", folder / f"sshd_config-{machine.address}"
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (folder / "ssh").write_text(
            f"#!/bin/sh\nexec {shutil.which('ssh')} -F /dev/null -i {key} -p 2222 "
            f'-l {getpass.getuser()} -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR "$@"\n'
        )
        (folder / "ssh").chmod(0o755)
    config.write_text(
        f"ListenAddress {machine.address}:2222\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
        "PasswordAuthentication no\nStrictModes no\nPidFile none\n"
        'ForceCommand echo Welcome; printf "no newline"; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    sshd = shutil.which("sshd", path=TOOLS["PATH"])
    assert sshd, "this test needs OpenSSH's server"
    if ROOT:  # sshd then insists on /run/sshd, which it gets in a private /run.
        script = 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"'
        wrapper = ["unshare", "--mount", "sh", "-c", script, "sh"]
    else:
        wrapper = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
    command = machine.command(*wrapper, sshd, "-D", "-e", "-f", config)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Server listening" in line for line in server.stderr)
            yield {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}
        finally:
            server.terminate()
