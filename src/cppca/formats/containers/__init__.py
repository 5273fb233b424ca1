"""Files of named arrays: HDF5, NetCDF, Zarr and MATLAB, and the CF conventions that they share."""
