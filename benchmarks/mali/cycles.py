"""A launch's modelled time: the largest of five bounds."""

import dataclasses
import functools
import hashlib
import pickle
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mali import listings, warps
from benchmarks.mali.warps import LANES

CORES, MHZ, ENGINES = 4, 1000, 4  # clpeak gives 470 GFLOP/s, of the 512 that these make
BYTES_PER_US = 25_000  # clpeak gives 25 to 27 GB/s
WARPS = 128  # that a core holds at up to 32 registers each; with more it holds half


@dataclass(frozen=True)
class Guesses:
    """What nobody has published. `remote-tune selftest` measures these on a board."""

    bus_bytes: float = 64  # that the load unit returns a cycle; it also serves one cache line
    texel_cycles: float = 4
    lone_issue_cycles: float = 2  # between the instructions of one warp
    hit_cycles: float = 30
    miss_cycles: float = 100
    launch_us: float = 10

    def varied(self):
        """Each guess halved, and doubled."""
        return {
            f"{name} x{factor}": dataclasses.replace(self, **{name: value * factor})
            for name, value in dataclasses.asdict(self).items()
            for factor in (0.5, 2)
        }


@dataclass(frozen=True)
class Profile:
    """What a launch does, before any guess."""

    trace: warps.Trace
    issued: Counter  # by the mean warp
    registers: int
    spills: int

    def bounds_us(self, guesses):
        trace, issued = self.trace, self.issued
        on_core = -(-trace.groups // CORES) * trace.warps_per_group  # on the busiest
        access_cycles = sum(
            count * max(lines, size * LANES / guesses.bus_bytes)
            for (lines, size), count in trace.accesses.items()
        )
        spilt = max(0, issued["accesses"] - trace.accesses.total())
        missed = min(1, trace.misses / max(issued["waits"], 1))
        delay = guesses.hit_cycles + (guesses.miss_cycles - guesses.hit_cycles) * missed
        alone = issued["instructions"] * guesses.lone_issue_cycles + issued["waits"] * delay
        cycles = {
            "arithmetic": on_core * max(issued["instructions"], 4 * issued["slow"]) / ENGINES,
            "load_store": on_core * (access_cycles + spilt),
            "texture": on_core * issued["texels"] * guesses.texel_cycles,
            "latency": max(1, on_core / (WARPS // 2 if self.registers > 32 else WARPS)) * alone,
            "memory": sum(trace.buffer_bytes.values()) / BYTES_PER_US * MHZ,
        }
        return {name: count / MHZ for name, count in cycles.items()}

    def time_us(self, guesses):
        return max(self.bounds_us(guesses).values()) + guesses.launch_us

    @property
    def multiply_add_us(self):
        every = self.issued["multiply_adds"] * self.trace.groups * self.trace.warps_per_group
        return every / (CORES * ENGINES * MHZ)


@dataclass(frozen=True)
class Cost:
    """A Program's launches, but for those that run once."""

    launches: list
    profiles: list
    lasting: set  # the buffers that no kernel can keep in a cache: weights, inputs and outputs

    def time_us(self, guesses=Guesses()):
        return sum(x.time_us(guesses) for x in self.profiles)

    @property
    def roofline_us(self):
        moved = sum(
            profile.trace.buffer_bytes.get(number, 0)
            for launch, profile in zip(self.launches, self.profiles, strict=True)
            for number, name in enumerate(launch.args)
            if name in self.lasting
        )
        return max(sum(x.multiply_add_us for x in self.profiles), moved / BYTES_PER_US)


def costs(programs, may_fail=False, position=0):
    """Price some Programs. With `may_fail`, one that Mesa cannot compile is None.

    Sizes are at their bounds, and a decoder's first token is at `position`.
    """
    timed = [[x for x in program.launches if not x.setup] for program in programs]
    sources = {x.name: x.source for program in programs for x in program.kernels}
    used = list({x.kernel for own in timed for x in own})
    compiles = listings.compile_all([sources[name] for name in used])
    failed = {name for name, is_ok in zip(used, compiles, strict=True) if not is_ok}
    if failed and not may_fail:
        raise RuntimeError(f"Mesa cannot compile {', '.join(sorted(failed))}")

    def cost(program, launches):
        sizes = (x.name for x in program.buffers if x.role == "size")
        known = dict(zip(sizes, (x.high for x in program.dimensions), strict=True))

        def scalars(launch):
            names = re.findall(r"(\w+)[,)]", sources[launch.kernel].partition("__kernel")[2])
            own = known | {x: position for x, y in zip(launch.args, names) if y == "position"}  # noqa: B905
            return {number: own[x] for number, x in enumerate(launch.args) if x in own}

        profiles = [
            _profile(sources[x.kernel], x.global_size, x.local_size, scalars(x)) for x in launches
        ]
        images = {b.name: b.nbytes for b in program.buffers if b.storage == "image"}
        for launch, profile in zip(launches, profiles, strict=True):  # a trace sees no texels
            own = {n: images[name] for n, name in enumerate(launch.args) if name in images}
            profile.trace.buffer_bytes |= own
        return Cost(launches, profiles, {b.name for b in program.buffers if b.role != "scratch"})

    return [
        cost(program, own) if failed.isdisjoint(x.kernel for x in own) else None
        for program, own in zip(programs, timed, strict=True)
    ]


def _profile(source, *launch):
    key = repr((_own_code(), source, *launch)).encode()
    path = listings.FOLDER / f"{hashlib.sha256(key).hexdigest()[:24]}.profile"
    if not path.exists():
        listing, issued = listings.listing(source), Counter()
        trace = warps.trace(listing.text, *launch)
        for number, counts in listing.blocks().items():
            issued.update({name: n * trace.blocks[number] for name, n in counts.items()})
        path.write_bytes(pickle.dumps(Profile(trace, issued, listing.registers, listing.spills)))
    return pickle.loads(path.read_bytes())


@functools.cache
def _own_code():
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()
