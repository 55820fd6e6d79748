"""The layers between an env's spaces and a network."""
