from moeferry.deep_ep import EPBuffer, EPHandle

__all__ = ["EPBuffer", "EPHandle"]
