"""A run that takes a few seconds: 12 patches in batches of 8, so the last batch is short."""

QUICK = {
    "scales": "10",
    "init": "random",
    "epochs": 2,
    "batch_size": 8,
    "crop": 32,
    "queue_size": 20,
    "stain": "none",
    "device": "cpu",
    "precision": "float32",
}


def arguments(**changes):
    """The same as options of the command."""
    options = QUICK | changes
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
