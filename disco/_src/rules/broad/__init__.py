"""DiscoRL's rule, with more of the algorithm left to discover."""
