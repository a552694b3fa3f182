"""Compiling for a GPU that is not there, and counting what the program would do."""
