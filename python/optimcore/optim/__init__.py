"""The optimizers for arrays of any library, with their groups and their checkpoints."""
