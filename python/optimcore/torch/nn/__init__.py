"""Group norm, as a function and as a layer."""
