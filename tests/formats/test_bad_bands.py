"""Bands that a user or a product flags as bad."""

import h5py
import numpy as np
import pytest

from cppca import InputError, Metadata
from cppca.formats.bands import with_bad_bands
from cppca.formats.registry import read

BANDS = Metadata(wavelengths=np.arange(400, 2500, 5) / 1000, wavelength_units="um")


def flagged(choice, metadata=BANDS):
    return np.flatnonzero(np.logical_not(with_bad_bands(metadata, choice, 420).good_bands)).tolist()


@pytest.mark.parametrize(
    "choice",
    [
        [0, 1, 200, 201, 202],
        np.array([202, 201, 200, 1, 0]),
        [range(2), (1400, 1410)],
        np.array([[0, 405], [1410, 1400]]),
        np.isin(np.arange(420), [0, 1, 200, 201, 202]),
        "0,1,200:203",
        ":2, 1400 - 1410 nm",
        "0-1;1400-1410",
        "0 1 1.4-1.41µm",
    ],
)
def test_bands_are_named_by_number_or_by_wavelength(choice):
    assert flagged(choice) == [0, 1, 200, 201, 202]


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ([1400, 1410], "no band 1400"),
        ([-1], "include -1"),
        ([1.5], "include 1.5"),
        ([True], "include True"),
        ([(1, 2, 3)], "not a range"),
        ([(3000, 4000)], "within 400 to 2495"),
        ("400-410", "400:411 or 400-410nm"),
        ("water", "'water'"),
        (range(420), "every band"),
    ],
)
def test_a_choice_that_makes_no_sense_is_refused(choice, cause):
    with pytest.raises(InputError, match=cause):
        flagged(choice)


def test_ranges_need_wavelengths():
    with pytest.raises(InputError, match="no wavelengths"):
        flagged([(400, 500)], Metadata())


def test_neons_windows_are_flags_and_a_users_are_added(tmp_path, values):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        site = file.create_group("SJER/Reflectance")
        site["Reflectance_Data"] = values
        site["Metadata/Spectral_Data/Wavelength"] = [1339.0, 1400, 1700, 1955]
        site.attrs.update(Band_Window_1_Nanometers=[1340, 1445])
        site.attrs.update(Band_Window_2_Nanometers=[1790, 1955])
    assert read(tmp_path / "x.h5").metadata.good_bands == (True, False, True, False)
    assert read(tmp_path / "x.h5", bad_bands=0).metadata.good_bands == (False, False, True, False)
