"""A rule whose lifetime network sets the coefficients of a known algorithm."""
