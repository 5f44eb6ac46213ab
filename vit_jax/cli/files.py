"""The file that --out names."""

from pathlib import Path

from vit_jax.messages import InputError, cannot_write


def check_suffix(out: str, *suffixes: str) -> str:
    suffix = Path(out).suffix.lower().removeprefix(".")
    if suffix not in suffixes:
        raise InputError(f"--out={out} must end in .{' or .'.join(suffixes)}.")
    return suffix


def write_output(out: str, content: bytes) -> None:
    path = Path(out).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise cannot_write(out, error, "--out") from error
    print(f"Wrote {out}")
