"""Running on many machines, through Dask distributed. Each Dask worker owns isolated children."""
