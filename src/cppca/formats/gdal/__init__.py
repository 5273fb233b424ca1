"""The rasters that GDAL reads, through rasterio."""
