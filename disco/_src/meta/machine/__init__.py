"""Where agents are kept and computed. Nothing here changes a result but by rounding."""
