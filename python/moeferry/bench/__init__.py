"""Times moeferry through Python beside its peers. Run ``python -m moeferry.bench --help``."""
