from pathlib import Path


def contents(folder="."):
    """The bytes of every file below the folder, hidden ones too."""
    return {p.as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def hidden(folder="."):
    return sorted(Path(folder).rglob(".*"))


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
