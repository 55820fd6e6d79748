"""A Godot game as a vector env, by the Godot RL Agents plugin's protocol."""
