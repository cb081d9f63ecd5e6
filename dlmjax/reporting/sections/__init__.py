"""The sections of the report. Each module has a `build` that makes one from an analysis."""
