"""What to run for each way of measuring a cell."""
