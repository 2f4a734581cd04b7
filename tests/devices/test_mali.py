import dataclasses
import tomllib

import pytest

from remote_tune.devices.mali import identify, mali_of
from remote_tune.devices.profiles import load_profile, profile_names
from remote_tune.schedules.limits import Limits, Target
from tests.support.farm import ROOT


@pytest.mark.parametrize(
    ("name", "model", "family", "mesa", "watchdog_s"),
    [
        ("Mali-T628", "T628", "Midgard", False, 5),
        ("Mali-T860", "T860", "Midgard", False, 5),
        ("Mali-T860 (Panfrost)", "T860", "Midgard", True, 0.5),
        ("Mali T860 (Panfrost)", "T860", "Midgard", True, 0.5),
        ("Mali-G71", "G71", "Bifrost", False, 5),
        ("Mali-G31 r0p0", "G31", "Bifrost", False, 5),
        ("Mali-G52 r1p0", "G52", "Bifrost", False, 5),
        ("Mali-G57 (Panfrost)", "G57", "Valhall", True, 0.5),
        ("Mali-LODX r0p0", "G610", "Valhall", False, 2.6),
        ("Mali-G610 MC6 r0p0", "G610", "Valhall", False, 2.6),
        ("Mali-G610 (Panfrost)", "G610", "Valhall", True, 5),
        ("Mali-G720-Immortalis r0p0", "G720", "Valhall", False, 2.6),
        ("Mali-G925-Immortalis MC12 r0p1", "G925", "Valhall", False, 2.6),
        ("Mali-G1-Ultra MC12 r0p1", "G1", "Valhall", False, 2.6),
        ("Mali-TKRX r0p0", "TKRX", "unknown", False, 2.6),
    ],
)
def test_names(name, model, family, mesa, watchdog_s):
    mali = identify(name)
    assert (mali.model, mali.family, mali.mesa, mali.watchdog_s) == (
        model,
        family,
        mesa,
        watchdog_s,
    )


def test_other_devices_are_not_malis():
    assert [identify(name) for name in ("NVIDIA H100", "pthread-cortex-a72", "Somalia")] == [
        None
    ] * 3


def test_an_unknown_mali_gets_the_safe_bounds():
    device = dataclasses.replace(load_profile("rk3588").board.devices[0], name="Mali-X9")
    limits = Limits.of(Target(device), "float32")
    assert (limits.max_group, limits.max_split, limits.max_outputs) == (64, 16, 32)


def test_the_profiles_name_their_sources_and_their_guesses():
    wanted = {"rk3399", "rk3588", "odroid-xu4", "odroid-n2", "hikey960", "rk3288"}
    assert wanted <= set(profile_names())
    for name in profile_names():
        profile, table = (
            load_profile(name),
            tomllib.loads((ROOT / f"boards/{name}.toml").read_text()),
        )
        assert "gpu" not in table or mali_of(profile.board.devices[0]).family != "unknown"
        assert profile.sources
        fields = {*table, *(f"gpu.{field}" for field in table.get("gpu", ()))}
        assert set(profile.unconfirmed) <= fields
    assert load_profile(" Odroid_XU4 ").name == "odroid-xu4"
