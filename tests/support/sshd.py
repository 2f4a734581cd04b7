"""This machine as a board behind OpenSSH on loopback, with keys and settings of its own."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from tests.support.farm import Program, is_running
from tests.support.relay import Relay

SSH = shutil.which("ssh")
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


def ssh_with(folder, hosts):
    """A PATH whose `ssh` knows only these hosts, each a name with its settings."""
    lines = [f"Host {name}\n {settings}" for name, settings in hosts.items()]
    lines += ["Host *", "HostName 127.0.0.1", "IdentitiesOnly yes", "IdentityAgent none"]
    lines += ["StrictHostKeyChecking no", "UserKnownHostsFile /dev/null", "BatchMode yes"]
    (folder / "ssh_config").write_text("\n".join(lines) + "\n")
    program = folder / "bin/ssh"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f'#!/bin/sh\nexec {SSH} -F {shlex.quote(str(folder))}/ssh_config "$@"\n')
    program.chmod(0o755)
    return f"{program.parent}:{os.environ['PATH']}"


class Sshd:
    """The host `board` goes through `cable`, and `direct` does not. Each login prints, then runs
    the file `profile`. `behind` has a jump host, `stranger` has the wrong key, and nothing listens
    at `absent`.
    """

    def __init__(self, folder):
        assert SSH and SSHD, "install openssh-client and openssh-server"
        self.temporary, self.profile, port = folder / "board tmp", folder / "profile", free_port()
        self.temporary.mkdir()
        self.profile.touch()
        key, wrong = make_key(folder / "key"), make_key(folder / "wrong")
        (folder / "banner").write_text("Authorised users only\n")
        (folder / "login").write_text(
            f"echo Welcome; printf 'no newline'; echo 'a warning' >&2\n"
            f"export TMPDIR='{self.temporary}'; . {self.profile}; exec $SSH_ORIGINAL_COMMAND\n"
        )
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {make_key(folder / 'host')}\n"
            f"AuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM yes\n"
            f"PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"Banner {folder}/banner\nForceCommand exec sh {folder}/login\n"
        )
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # its empty prison
        self.server = Program([SSHD, "-D", "-e", "-f", folder / "sshd_config"], folder / "sshd.log")
        self.server.expect("Server listening")
        self.cable = Relay(port)
        login = f"User {getpass.getuser()}\n IdentityFile"
        hosts = {
            "board": f"Port {self.cable.address.split(':')[1]}\n {login} {key}",
            "direct": f"Port {port}\n {login} {key}",
            "stranger": f"Port {port}\n {login} {wrong}",
            "behind": f"Port {port}\n {login} {key}\n ProxyJump direct",
            "absent": f"Port {free_port()}",
        }
        self.path = ssh_with(folder, hosts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cable.__exit__()
        self.server.end()

    def processes(self):
        """All that logins have started, even those that have lost their parent."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary) and is_running(process):
                    found.append(process)
        return found
