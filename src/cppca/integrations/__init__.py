"""What other libraries load: xarray, Zarr and scikit-learn."""
