"""One module for each program that takes a selector."""
