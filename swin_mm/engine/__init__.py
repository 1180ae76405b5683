"""Fitting a recipe to data and hardware, and running it."""
