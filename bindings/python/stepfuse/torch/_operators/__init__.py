"""The public functions, a module for each family, over the generated operators in `raw`."""
