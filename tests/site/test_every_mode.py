"""Every part that goes through the site gives one answer per token, however it is run."""

import functools
import itertools

import changed_parts
import pytest
import todays_blocks
from harness import CFG, MODES, Case
from helpers import example, make, slow_except
from twins import TWINS

WINDOWS = CFG.replace(layer_pattern=({"window": 3}, {"positions": "alibi"}))
CORNERS = {"remembering": (changed_parts.init_remembering, CFG), "attending": (changed_parts.init_attending, WINDOWS)}
BUILT_IN = {
    "hybrid": (todays_blocks.init_hybrid, todays_blocks.HYBRID),
    "latent": (todays_blocks.init_latent, todays_blocks.LATENT),
}


@functools.cache
def case(name):
    if name in TWINS:
        return Case(make(example(name).init, CFG), TWINS[name])
    if name in BUILT_IN:
        init, cfg = BUILT_IN[name]
        return Case(make(init, cfg), todays_blocks.twin, cfg)
    init, cfg = CORNERS[name]
    return Case(make(init, cfg), changed_parts.twin, cfg)


CASES = list(itertools.product([*CORNERS, *BUILT_IN, *TWINS], MODES))


@pytest.mark.parametrize(("name", "mode"), slow_except(CASES, ("remembering", "decoded"), ("hybrid", "packed")))
def test_against_a_twin(name, mode):
    MODES[mode](case(name))
