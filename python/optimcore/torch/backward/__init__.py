"""Taking gradients during backward, to step at once or to keep them on the host."""
