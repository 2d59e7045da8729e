"""What all front ends share about state: its slots, and checking and converting saved values."""
