"""Scores as HTML, plots and rows of text."""
