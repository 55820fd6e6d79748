"""All that surrounds the script's loop: setting up, logging, saving and stopping."""
