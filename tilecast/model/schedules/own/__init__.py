"""The schedules of the kernels in `tilecast.kernels`."""
