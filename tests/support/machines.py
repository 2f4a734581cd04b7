"""Whole emulated boards, with their own kernel and no Python, behind ssh or adb."""

import os
import subprocess

from tests.support.farm import ROOT, Program, wait_for
from tests.support.mesa import EMULATION
from tests.support.sshd import free_port, ssh_with

# Each takes over a minute, and adb-arm64 needs files that we cannot distribute.
USUAL = "ssh-arm64"
CHOSEN = os.environ.get("MACHINES", USUAL).split()


class Machine:
    """`where` holds the flags that name it, under the variables in `environment`."""

    def __init__(self, kind, folder):
        self._files, self._folder, self._port = EMULATION / kind, folder, free_port()
        assert (self._files / "ready").exists(), f"run `make emulation MACHINES={kind}`"
        self.is_android, self._adb_server = kind.startswith("adb"), None
        if self.is_android:
            port, serial = free_port(), f"127.0.0.1:{self._port}"
            self.environment = {"ANDROID_ADB_SERVER_PORT": str(port)}
            alone = {"HOME": str(folder), "ADB_MDNS": "0", "ADB_EMU": "0", "ADB_USB": "0"}
            self._adb_server = Program(
                ["adb", "-L", f"tcp:localhost:{port}", "nodaemon", "server"],
                folder / "adb.log",
                alone,
            )
            wait_for(self._adb_server.net_connections)
            self.where, self._shell = ["--adb", serial], ["adb", "-s", serial, "shell", "-T"]
            self.home = "/data/local/tmp"
        else:
            settings = f"Port {self._port}\n User user\n IdentityFile {self._files}/key"
            self.environment = {"PATH": ssh_with(folder, {"pi": settings})}
            self.where, self._shell, self.home = ["--ssh", "pi"], ["ssh", "pi"], "/home/user"
        self.power_on()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.power_off()
        if self._adb_server:
            self._adb_server.end()

    def power_on(self):
        command = [ROOT / "emulation/vm-run.sh", self._files, self._port]
        self._qemu = Program(command, self._folder / "qemu.log")
        self._qemu.expect("the board is up", 300)
        wait_for(self._answers, 120, "its shell")

    def power_off(self):
        self._qemu.end()

    def run(self, line, data=b""):
        return self._on_host([*self._shell, line], data)

    def _answers(self):
        if self.is_android:
            self._on_host(["adb", "connect", self.where[1]])
        return self.run("true").returncode == 0

    def _on_host(self, command, data=b""):
        variables = {**os.environ, **self.environment}
        return subprocess.run(command, input=data, capture_output=True, env=variables, timeout=300)
