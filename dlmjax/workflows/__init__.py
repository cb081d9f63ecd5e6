"""Jobs composed from the rest of the package."""
