"""Other libraries' weights, read with no PyTorch: Hugging Face's, timm's and Google's."""
