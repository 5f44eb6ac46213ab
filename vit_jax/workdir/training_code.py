"""Tells the files that can change a run's result from those of the tools around it."""

from vit_jax.workdir.code import Hashes, missing_from

# The package's folders and files that cannot change a run's result, wherever in it they lie.
_NOT_TRAINING = {
    "app",
    "cli",
    "export",
    "labelling",
    "sweeps",
    "viz",
    "audit.py",
    "curves.py",
    "drawing.py",
    "evidence.py",
    "figure.py",
    "messages.py",
    "outputs.py",
    "page.py",
    "report.py",
    "search.py",
}


def training_files(files: Hashes) -> Hashes:
    """Keeps those files that can change a run's result."""

    def takes_part(name: str) -> bool:
        if not name.startswith("vit_jax/"):
            return True
        is_entry_point = name in ("vit_jax/__init__.py", "vit_jax/__main__.py")
        return not is_entry_point and _NOT_TRAINING.isdisjoint(name.split("/"))

    return {name: x for name, x in files.items() if takes_part(name)}


def training_changes(before: Hashes, now: Hashes) -> list[str]:
    """Lists the files that were edited, added or removed, and that can change a run's result."""
    before = training_files(before)
    now = training_files(now)
    return sorted(missing_from(before, now) | missing_from(now, before))
