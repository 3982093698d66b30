"""The PyTorch side: tensors, operators and their gradients. Imported only once PyTorch has been."""
