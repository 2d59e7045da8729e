"""A module for each mechanism of another library that our optimizers must work with."""
