"""bsuite (Osband et al. 2020), as jittable environments."""
