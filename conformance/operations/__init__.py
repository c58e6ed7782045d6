"""Every row of the kernel tables against the spec."""
