"""benchmarks/speed.py: who takes part, and that they do the same work. Nothing here depends on a time."""

import pytest

from benchmarks import speed


def test_another_script_can_take_turns_with_its_own_flags():
    names = ["plainrl", "plainrl/sac_plus --n-step 2"]  # sac_v2.py would refuse this flag
    seconds, warm_up = speed.measure("sac_v2", "small", 2, names, threads=1)
    assert {name: len(turns) for name, turns in seconds.items()} == dict.fromkeys(warm_up, 2) and list(warm_up) == names


def test_unequal_work_is_refused():
    with pytest.raises(SystemExit, match="did not do the same work"):
        speed.measure("sac_v2", "small", 1, ["plainrl", "plainrl --updates-per-step 2"], threads=1)
