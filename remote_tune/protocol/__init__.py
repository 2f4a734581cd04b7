"""Transport: the messages between host, tracker and board, their channels and tokens."""

import os

# gRPC reads these once, when it is first imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Children are started with exec, and gRPC's fork handlers can stall while a stream is open.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # the one that knows .local names
