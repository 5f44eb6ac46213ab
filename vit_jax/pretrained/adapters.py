"""Refuses a model that comes with a PEFT adapter, such as a LoRA.

Reading only the base weights would give another model's answers. Applying the adapter is not safe
either, since the files do not say whether the weights beside it already include it.
"""

from pathlib import Path

from vit_jax.messages import InputError

CONFIG_FILE = "adapter_config.json"
_FILES = (CONFIG_FILE, "adapter_model.safetensors", "adapter_model.bin")


def adapter_files(folder: Path) -> list[str]:
    return [name for name in _FILES if (folder / name).is_file()]


def refuse_adapter(folder: Path, origin: str) -> None:
    if not (files := adapter_files(folder)):
        return
    message = (
        f"{origin} has a PEFT adapter ({files[0]}), which is not applied here. Merge it into its "
        "base model, with PeftModel.from_pretrained(base, adapter).merge_and_unload(), save that "
        "and the image processor with save_pretrained(FOLDER), and name that folder."
    )
    if (folder / "config.json").is_file():
        message += (
            " To use the weights beside the adapter as they are, name a copy of the folder "
            "without the adapter_* files."
        )
    raise InputError(message)
