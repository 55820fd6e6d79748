"""What the settings are, and how flags, files, presets and checkpoints decide them."""
