from ranks import pool

__all__ = ["pool"]
