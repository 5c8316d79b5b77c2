"""Scoring masks against labels, and networks against each other."""
