"""NaN and infinite values, and mixed precision."""
