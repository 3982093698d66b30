from moeferry.deep_ep import Buffer

__all__ = ["Buffer"]
