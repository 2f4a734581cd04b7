"""The tracker as a running process."""

import asyncio
import signal
from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from remote_tune.errors import Error
from remote_tune.protocol import channel, wire
from remote_tune.protocol.address import Address
from remote_tune.tracker.identity import Identity
from remote_tune.tracker.service import TrackerService, log


def _bind(server: grpc.aio.Server, identity: Identity, host: str, ports: Sequence[int]) -> int:
    credentials = grpc.ssl_server_credentials([(identity.key_pem, identity.certificate_pem)])
    for port in ports:
        try:
            return server.add_secure_port(str(Address(host, port)), credentials)
        except RuntimeError:
            continue
    raise Error(
        f"cannot listen on {Address(host, ports[0])}: another program has that port, "
        "or the host is not this machine; change --port or --host"
    )


async def serve(
    identity: Identity,
    host: str,
    ports: Sequence[int],
    on_ready: Callable[[int], None],
    metrics_port: int | None = None,
) -> None:
    """Serve on the first free port until SIGTERM."""
    service = TrackerService(identity)
    # Without this, a second tracker would share the port in silence and get half the boards.
    server = grpc.aio.server(options=[*channel.OPTIONS, ("grpc.so_reuseport", 0)])
    server.add_generic_rpc_handlers([service.handler()])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
    port = _bind(server, identity, host, ports)
    if metrics_port is not None:
        from remote_tune.tracker.metrics import serve_metrics

        bound = serve_metrics(service.dispatcher, host, metrics_port)
        log.info("metrics are at http://%s/metrics", Address(host, bound))
    await server.start()
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    on_ready(port)
    tasks = [asyncio.ensure_future(job) for job in (service.keep_watch(), stopped.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await server.stop(None)
