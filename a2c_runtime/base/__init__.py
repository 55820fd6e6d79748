"""What knows nothing of training: nested tensors, files, the machine and its devices."""
