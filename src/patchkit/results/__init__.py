"""What a sweep returns: statistics, reports, plots and tables."""
