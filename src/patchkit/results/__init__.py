"""What a sweep returns: its numbers, their statistics, and their words, tables and files."""
