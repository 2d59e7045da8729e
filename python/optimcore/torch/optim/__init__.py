"""The optimizers: torch's protocol, their state, their checkpoints and the weights' average."""
