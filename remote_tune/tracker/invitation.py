"""What a starting tracker tells its user: how to bring a board in."""

import ipaddress
import socket

from remote_tune.protocol.address import Address
from remote_tune.protocol.tokens import Bearer
from remote_tune.tracker.identity import Identity


def reachable_host(host: str) -> str:
    """For a wildcard, this machine's first address on a network."""
    if host not in ("0.0.0.0", "::"):
        return host
    import psutil

    stats = psutil.net_if_stats()
    addresses = [
        (name.startswith(("docker", "br-", "virbr", "veth")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in stats and stats[name].isup
        if not ipaddress.ip_address(entry.address).is_loopback
    ]
    return min(addresses, key=lambda entry: entry[0], default=(False, socket.gethostname()))[1]


def text(identity: Identity, address: Address, to_terminal: bool) -> str:
    """Output that is not a terminal is probably a log, and gets no token."""
    token = identity.token(Bearer.BOARD).reveal() if to_terminal else "TOKEN"
    dial = Address(reachable_host(address.host), address.port)
    options = f"--tracker {dial} --key my-board --token {token}"
    lines = [
        f"tracker listening on {address}",
        "To lend a board that ssh reaches (or a phone, with --adb auto), run here:",
        f"  rpc_server {options} --ssh HOST",
        "Or copy the file from `remote-tune pack-server` to a board, and run there:",
        f"  python3 rpc_server.pyz {options}",
    ]
    if not to_terminal:
        lines.append("`remote-tune token board` prints the TOKEN.")
    if address.host in ("127.0.0.1", "::1", "localhost"):
        lines.append("Only this machine can connect; for a server elsewhere, add --host 0.0.0.0.")
    return "\n".join(lines)
