"""What a graph means: weights and constants, ties, names, sample axes and scopes."""
