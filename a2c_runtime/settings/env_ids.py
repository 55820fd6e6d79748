"""What an --env-id says by its form alone."""


def is_godot(env_id: str) -> bool:
    """`godot` is the game in the editor, and `godot:PATH` an exported one."""
    return env_id.partition(":")[0] == "godot"


def names_code(env_id: str) -> bool:
    """Whether making this env would import a module that the id names, or talk to a program."""
    return ":" in env_id or is_godot(env_id)
