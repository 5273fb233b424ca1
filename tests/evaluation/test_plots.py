import cppca
from cppca.evaluation import plots


def test_decoders_are_shown_with_their_errors_on_one_scale(small):
    results = {"near": cppca.compare(small, small + 1), "far": cppca.compare(small, small + 50)}
    panels = {panel.get_title(): panel for panel in plots.decoders(results).axes}
    assert {"Original", f"far: {results['far'].snr:.1f} dB"} <= panels.keys()
    (near,), (far,) = (panels[f"{name}: RMS error"].images for name in results)
    assert (near.get_array().max(), far.get_array().max()) == (1, 50)
    assert near.get_clim() == far.get_clim()
