"""The same options give the same sensor, wherever they are given."""

import numpy as np
import pytest

import cppca
from cppca.stream.container.reader import StreamReader


@pytest.mark.parametrize("extra", ["", "prior", "weights", "n_partitions"])
def test_every_entry_point_builds_the_same_sensor(small, extra):
    extras = {"prior": cppca.learn_prior(small), "weights": np.arange(40, 80), "n_partitions": 9}
    options = {"subrate": 0.3, "design": "smooth", "seed": 3}
    options |= {extra: extras[extra]} if extra else {}
    made = cppca.make_sensor(40, **options)
    assert made.measures_like(cppca.project(small, **options).sensor)
    assert made.measures_like(cppca.StreamEncoder(90, 40, "int16", step=8, **options).sensor)
    assert made.measures_like(StreamReader(cppca.encode(small, **options)).sensor)


def test_both_encoders_give_large_matrices_the_same_few_partitions():
    data = cppca.encode(cppca.synthetic_scene(8, 24, 224), subrate=0.5, bits_per_sample=1)
    sensor = cppca.StreamEncoder(24, 224, "int16", subrate=0.5, step=8).sensor
    assert sensor.measures_like(StreamReader(data).sensor)
    assert sensor.n_partitions == 32


@pytest.mark.parametrize("options", [{"prior": "self"}, {"weights": "equal"}])
def test_options_that_need_a_cube_are_refused_without_one(options):
    with pytest.raises(cppca.InputError, match="needs the whole cube"):
        cppca.make_sensor(20, subrate=0.5, **options)
