"""The search for a step."""

import math

from hypothesis import given
from hypothesis import strategies as st

from cppca.encoding.lossy.rate import RateControl, StepRange, Trial

STEPS = StepRange(1e-6, 1e6)
starts, slopes = st.floats(-13, 13).map(math.exp), st.floats(0.2, 4)


@given(starts, slopes, slopes, st.sampled_from([-1, 1]))
def test_a_window_is_found_from_any_start_with_any_guess_at_the_slope(start, true, guess, sign):
    control = RateControl(start, sign * guess, STEPS)
    control.find_step(lambda step: Trial(step ** (sign * true), 4.95, 5))
    assert 4.95 <= control.step ** (sign * true) <= 5


@given(starts)
def test_a_jump_across_the_window_ends_just_under_it(start):
    control, tried = RateControl(start, -1, STEPS), []
    control.find_step(
        lambda step: tried.append(step) or Trial((9 if step < 3 else 3) / step, 2, 2.1)
    )
    assert 3 <= control.step == tried[-1] < 3.1


@given(starts)
def test_a_window_out_of_reach_ends_at_the_end_of_the_range(start):
    control = RateControl(start, -1, STEPS)
    control.find_step(lambda step: Trial(10 + 1 / step, 1, 2))
    assert control.step == STEPS.coarsest


def test_the_prediction_is_right_for_a_power_law():
    assert math.isclose(RateControl(4, -2, STEPS).predict(Trial(400, 99, 101)), 8)
