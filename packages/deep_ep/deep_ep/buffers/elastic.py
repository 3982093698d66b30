from moeferry.deep_ep import ElasticBuffer, EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
