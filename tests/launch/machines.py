"""Two machines: network namespaces joined by a cable, and cut off from everything else.

Each one's first interface leads nowhere, and has the same address on both, as Docker's bridge does.
"""

import getpass
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

ROOT = os.getuid() == 0
TOOLS = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


@dataclass(frozen=True)
class Machine:
    address: str
    holder: int

    def command(self, *words):
        as_root = [] if ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.holder}", "--net", "--uts", *as_root, *map(str, words)]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True, env=TOOLS)


@contextmanager
def two_machines():
    with ExitStack() as stack:

        def hold(*unshare):
            """The namespace lasts until this process closes the pipe, or dies."""
            command = [*unshare, "--net", "--uts", "sh", "-c", "echo ready; exec cat"]
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout.readline(), "this test needs to make network namespaces"
            return holder.pid

        first = Machine("10.77.0.1", hold("unshare", *([] if ROOT else ["--map-root-user"])))
        second = Machine("10.77.0.2", hold(*first.command("unshare")))
        for each in first, second:
            each.shell("ip link add bridge0 type veth peer name bridge1")
            each.shell("ip addr add 172.17.0.1/16 dev bridge0; ip link set bridge0 up")
        first.shell(f"ip link add cable type veth peer name cable netns {second.holder}")
        for each in first, second:
            each.shell(f"ip addr add {each.address}/24 dev cable")
            each.shell("ip link set lo up; ip link set cable up")
            each.shell(f"hostname {each.address}")  # As on a cluster, its name resolves to it.
        yield first, second


@contextmanager
def ssh_server(machine, folder):
    """Yields an environment whose `ssh` can log in to `machine`, with keys made for the purpose."""
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "ssh").write_text(
        f"#!/bin/sh\nexec {shutil.which('ssh')} -F /dev/null -i {key} -p 2222 "
        f'-l {getpass.getuser()} -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR "$@"\n'
    )
    (folder / "ssh").chmod(0o755)
    (folder / "sshd_config").write_text(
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
    command = machine.command(*wrapper, sshd, "-D", "-e", "-f", folder / "sshd_config")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Server listening" in line for line in server.stderr)
            yield {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}
        finally:
            server.terminate()
