"""The matrix and the gate: cells, running them, and what their records add up to."""
