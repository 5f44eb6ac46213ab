"""Other libraries' weights, read with no PyTorch: Hugging Face's and timm's layouts, Google's npz."""
