"""The buffer classes, under the module names that DeepEP gives them."""
