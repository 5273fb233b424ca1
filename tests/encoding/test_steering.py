import numpy as np
import pytest

import cppca
from cppca.encoding.lines.steering import Steering
from cppca.encoding.sensors import SensorOptions
from cppca.sensing.strips import Strip, multiply


def steer(cube, height=16, subrate=0.2, design="smooth"):
    """The first rows that each new sensor measures."""
    options = SensorOptions(subrate, design, 0, None, "self", None)
    steering, changes = Steering(cube.shape[2], options), []
    for row in range(0, len(cube), height):
        block, sensor = cube[row : row + height], steering.sensor
        assignment = sensor.assignment(row, *block.shape[:2])
        values = multiply(block.reshape(-1, cube.shape[2]), assignment, sensor.matrices)
        strip = Strip(row, values.reshape(*assignment.shape, -1), assignment, sensor.projection)
        steering.observe(strip)
        if steering.sensor is not sensor:
            assert steering.sensor.n_measurements == sensor.n_measurements
            changes.append(row + height)
    return changes


@pytest.mark.parametrize("height", [1, 16])
def test_the_sensor_changes_after_sixteen_lines_and_again_only_with_the_scene(small, height):
    same = np.tile(small[:16], (3, 1, 1))
    first, blind, learned = steer(np.concatenate([same, same[..., ::-1]]), height)
    assert first == 16
    assert 48 < blind <= 64 < learned <= 80


def test_nothing_is_steered_where_nothing_can_be_gained(small):
    assert steer(small, subrate=1) == steer(small, subrate=0.01) == steer(0 * small) == []
    with pytest.raises(cppca.InputError, match="no multiplier"):
        steer(small, design="sums")


def strip_errors(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, subrate=0.2, step=2, **options)
    errors = cppca.decode(encoder.push(cube) + encoder.finish()) - cube.astype(float)
    return np.square(errors).reshape(len(cube) // 16, -1).sum(axis=1)


def test_a_steered_stream_gains_and_recovers_from_a_new_scene(scene):
    parts = (scene(name)[:48, :90, :188].astype(np.int16) for name in ("jasper_ridge", "cuprite"))
    cube = np.concatenate(list(parts))
    gains = 10 * np.log10(strip_errors(cube, design="uniform") / strip_errors(cube, prior="self"))
    assert min(gains[1:3]) > 2
    assert gains[4] > 0
    assert gains[5] > 1.5
