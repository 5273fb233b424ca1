"""Finding the values that must not be projected or predicted, and setting them aside."""
