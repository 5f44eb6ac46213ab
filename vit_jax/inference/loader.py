"""The one loader: from whatever a MODEL names to a model that is ready to use."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn

from vit_jax import registry
from vit_jax.config import default_config, keys
from vit_jax.config.keys import PRECISIONS
from vit_jax.config.loading import checked
from vit_jax.datasets.keys import KEYS
from vit_jax.files import local_path
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.evaluation import OutOfFold
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.new_head import with_untrained_head
from vit_jax.inference.onnx_graph import require_extra
from vit_jax.messages import MODEL_KINDS, InputError, listed, say
from vit_jax.models.wrapped import backbone_of, wraps_backbone
from vit_jax.pretrained import import_checkpoint, is_importable, malformed_as_input_error
from vit_jax.pretrained.checkpoint import resize_positions
from vit_jax.runtime import startup
from vit_jax.runtime.precision import resolved_precision
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.exported import model_folder, with_data
from vit_jax.workdir.metadata import (
    FAMILIARITY_FILE,
    METADATA_FILE,
    OUT_OF_FOLD_FILE,
    WEIGHTS_FILE,
    Metadata,
    Weights,
    read_arrays,
)
from vit_jax.workdir.modules import require_patches_last, spec_of
from vit_jax.workdir.rebuilding import is_stored, stored_module, stored_task, weight_differences
from vit_jax.workdir.same_outputs import require_same_outputs

RowsColumns = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The flags `--code`, `--allow-changed-code`, `--precision`, `--batch-size` and so on."""

    files: tuple[str | Path, ...] = ()
    allow_changed_code: bool = False
    precision: str = "float32"
    batch_size: int = 0  # 0 chooses a batch size that suits the model.
    image_size: tuple[int, ...] = ()  # By default, the model's own.
    aspect: float = 0.0  # Columns for each row. `image_size` takes this shape, and keeps its area.
    bit_depth: int = 0  # How many bits 16-bit files use. By default, the model's own.
    large: str = ""  # How a segmenter reads a far larger image: "whole" or "tiles".

    @classmethod
    def of(
        cls,
        code: Any,
        allow_changed_code: bool,
        precision: str = "float32",
        batch_size: int = 0,
        image_size: Any = None,
        bit_depth: int = 0,
    ) -> "LoadOptions":
        if not isinstance(batch_size, int) or batch_size < 0:
            raise InputError(f"batch_size={batch_size!r} must be a whole number, 1 or more.")
        _require_known(precision)
        if precision == "int8":
            require_extra("int8")
        files = (code,) if isinstance(code, str | Path) else tuple(code or ())
        size = checked("image_size", keys.image_size(), image_size or ())
        bit_depth = checked("bit_depth", KEYS["data.bit_depth"], bit_depth)
        return cls(files, allow_changed_code, precision, batch_size, size, bit_depth=bit_depth)


def load(
    model: str | Path,
    *,
    module: nn.Module | None = None,
    code: str | Path | Sequence[str | Path] = (),
    allow_changed_code: bool = False,
    precision: str = "float32",
    batch_size: int = 0,
    image_size: int | tuple[int, int] | None = None,
    bit_depth: int = 0,
    num_classes: int | None = None,
    large: str | None = None,
) -> Any:
    """Opens a workdir, an export, `hf:OWNER/NAME`, a Hugging Face or timm folder, or an `.npz`.

    Returns an image model, a segmenter or a translation model. Loading never runs stored code.

    - `module`: the Flax module, if the run was trained with `train(..., module=...)`.
    - `code`: the files of your own parts that the run was trained with. These files are run.
    - `allow_changed_code`: open the model even if an edit to the code has changed its outputs.
    - `precision`: "float32", or for an image model "bfloat16" or "int8", which round more.
      "auto" is bfloat16 where that is faster, and otherwise float32.
    - `batch_size`: how many examples to run at once. 0 chooses from the model's size.
    - `image_size`: run the model at another resolution than it was trained at.
    - `bit_depth`: how many bits of a 16-bit file hold the image, such as 12.
    - `num_classes`: replace the head with a new, untrained one. 0 leaves the model no head.
    - `large`: "whole" or "tiles", for how a segmenter reads an image that is far larger than its
      training images.
    """
    options = LoadOptions.of(code, allow_changed_code, precision, batch_size, image_size, bit_depth)
    loaded = open_model(model, dataclasses.replace(options, large=large or ""), module=module)
    return loaded if num_classes is None else with_untrained_head(loaded, num_classes)


def load_classifier(
    model: str | Path, load_options: LoadOptions, purpose: str, size: RowsColumns | None = None
) -> Classifier:
    options = dataclasses.replace(load_options, image_size=size) if size else load_options
    if not isinstance(loaded := open_model(model, options), Classifier):
        raise InputError(f"{purpose} needs an image model, and {model} translates text.")
    return loaded


def open_model(
    model: str | Path, load_options: LoadOptions, *, module: nn.Module | None = None
) -> Any:
    """Loads any MODEL."""
    startup.start(default_config().runtime)
    if is_importable(str(model)):
        loaded = _imported(str(model), load_options)
        loaded = loaded if module is None else _with_module(loaded, module)
    else:
        loaded = _stored(model, load_options, module)
    if isinstance(loaded, Classifier):
        if load_options.bit_depth:
            preprocessing = loaded.metadata.preprocessing | {"bit_depth": load_options.bit_depth}
            metadata = dataclasses.replace(loaded.metadata, preprocessing=preprocessing)
            loaded = dataclasses.replace(loaded, metadata=metadata)
        loaded.precision = resolved_precision(load_options.precision, loaded.weights)
        loaded.batch_size = load_options.batch_size
    elif load_options.image_size:
        raise InputError(f"{model} translates text, so leave out the image size.")
    elif load_options.precision not in ("float32", "auto"):
        say(f"Note: {load_options.precision} is for image models. Translation stays in float32.")
    if load_options.large and not hasattr(loaded, "large"):
        raise InputError(f"--large is for a segmenter, and {model} is not one. Leave the flag out.")
    if load_options.large:
        segmenter: Any = loaded
        segmenter.large = checked("large", keys.one_of("whole", "tiles"), load_options.large)
    return loaded


def _stored(model: str | Path, options: LoadOptions, module: nn.Module | None) -> Any:
    folder = model_folder(local_path(model, "A MODEL"))
    metadata, weights = read_stored(model)
    metadata = with_data(metadata)

    def require_same_code(module: nn.Module, task: Any) -> bool:
        return require_same_outputs(
            ReferenceOutputs(module, metadata, task),
            metadata.witness,
            weights,
            model,
            allow_changed_code=options.allow_changed_code,
        )

    if metadata.reads_text:
        text_model = registry.find(registry.LOADED_MODELS["sentences"])
        loaded = text_model(weights, metadata, folder, options.batch_size)
        require_same_code(loaded.module, None)
        return loaded

    task = stored_task(metadata, options.files, model)
    is_module_given = module is not None
    module = stored_module(metadata, options.files, model) if module is None else module
    cls = registry.LOADED_MODELS.get(task.labels)
    image_model = registry.find(cls) if cls else Classifier
    loaded = image_model(module, weights, metadata, task, folder, code=options.files)
    # A caller who passes another module than the trained one expects other outputs, so those are
    # not checked. Out-of-fold outputs hold only for the code that computed them.
    is_as_trained = not is_module_given or is_stored(_with_module(loaded, module).module, metadata)
    has_same_outputs = is_as_trained and require_same_code(module, task)
    if has_same_outputs and (folder / OUT_OF_FOLD_FILE).is_file():
        loaded.out_of_fold = OutOfFold(**read_arrays(folder / OUT_OF_FOLD_FILE))
    if (folder / FAMILIARITY_FILE).is_file():
        loaded.familiarity = Familiarity(**read_arrays(folder / FAMILIARITY_FILE))
    return _at_size(loaded, options) if options.image_size else loaded


def _with_module(loaded: Classifier, module: nn.Module) -> Classifier:
    if wrong := weight_differences(module, loaded.metadata, loaded.weights):
        raise InputError(f"Give the module that was trained. This one differs:{listed(wrong)}")
    return dataclasses.replace(loaded, module=module)


def _imported(model: str, options: LoadOptions) -> Classifier:
    found = import_checkpoint(model)
    with malformed_as_input_error(model):
        weights = found.weights(model)
    preprocessing = dataclasses.asdict(found.preprocessing)
    metadata = Metadata(found.task, spec_of(found.module), preprocessing, found.class_names)
    task = stored_task(metadata, (), model)
    loaded = Classifier(found.module, weights, metadata, task, text_tower=found.text)
    return _at_size(loaded, options, found.grid, found.antialias)


def read_stored(model: str | Path) -> tuple[Metadata, Weights]:
    """Reads the metadata and weights of a workdir or an export, and builds no module."""
    path = model_folder(local_path(model, "A MODEL"))
    if (path / METADATA_FILE).is_file():
        metadata = Metadata.read(path)
        if (path / WEIGHTS_FILE).exists():
            return metadata, read_arrays(path / WEIGHTS_FILE)
        from vit_jax.workdir.restoring import StoredCheckpoints

        weights, reference_outputs = StoredCheckpoints(path).newest_model()
        return dataclasses.replace(metadata, witness=reference_outputs), weights
    cause = "holds no model" if path.exists() else "does not exist"
    raise InputError(f"{model} {cause}. A MODEL is {MODEL_KINDS}.")


def _at_size(
    model: Classifier,
    options: LoadOptions,
    grid: RowsColumns | None = None,
    antialias: bool = False,
) -> Classifier:
    """Returns the model for another image size, with its position embeddings resized.

    `grid` is the grid of patches that they were learned for, if that is not the model's own.
    """
    module = backbone_of(model.module)
    weights = model.weights
    table = "params/backbone/positions" if wraps_backbone(model.module) else "params/positions"
    size = options.image_size or model.preprocessing.size
    stride = getattr(module, "patch_stride", 1)
    if not options.aspect and (size[0] % stride or size[1] % stride):
        raise InputError(
            f"An image size of {size[0]}x{size[1]} must be a multiple of {stride}, the side of "
            "this model's patches."
        )
    if options.aspect and hasattr(module, "patch_grid"):
        scales = options.aspect**-0.5, options.aspect**0.5
        size = tuple(max(1, round(size[0] * x / stride)) * stride for x in scales)
    if hasattr(module, "patch_grid"):
        old = grid or module.patch_grid(model.preprocessing.size)
        new = module.patch_grid(size)
        if old != new and table in weights:
            say(
                f"Note: resized the positional encoding from {old[0]}x{old[1]} to "
                f"{new[0]}x{new[1]} patches."
            )
            require_patches_last(
                module, model.preprocessing.shape, "Keep the model's own image size"
            )
            weights = weights | {table: resize_positions(weights[table], old, new, antialias)}
    preprocessing = model.metadata.preprocessing | {"size": size}
    if tuple(size) != model.preprocessing.size:
        preprocessing["trim"] = (0, 0)  # Whole patches leave nothing over.
        # Familiarity and out-of-fold outputs were measured at the model's own size.
        model = dataclasses.replace(model, familiarity=None, out_of_fold=None)
    metadata = dataclasses.replace(model.metadata, preprocessing=preprocessing)
    if not grid and (wrong := weight_differences(model.module, metadata, weights)):
        raise InputError(
            "This model's weights fit only its own image size, so leave out the image size. These "
            f"would not fit:{listed(wrong)}"
        )
    return dataclasses.replace(model, weights=weights, metadata=metadata)


def _require_known(precision: str) -> None:
    known = (*PRECISIONS, "auto")
    if precision not in known:
        raise InputError(f"precision={precision!r} must be one of {', '.join(known)}.")
