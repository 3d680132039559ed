"""What a pass will hold, worked out in NumPy alone: no model, no tensors."""
