"""DiLoCo for PyTorch Lightning."""
