"""What stands on a trained run: evaluate, plot, export and sweep."""
