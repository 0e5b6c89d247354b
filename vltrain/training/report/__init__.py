"""The HTML report of a run or of one evaluation, and what its scores say of each record."""
