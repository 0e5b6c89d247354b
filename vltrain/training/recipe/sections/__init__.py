"""A recipe's sections. The table of keys in docs/recipes.md is made from their docstrings."""
