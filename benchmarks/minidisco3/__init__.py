"""The evidence for minidisco3."""
