"""A language model as the policy: its text, its sampler and its updates."""
