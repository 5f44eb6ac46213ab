"""An export's model card: the classes, the scores, and how to run it."""

import dataclasses
import json
import re
import shlex
from pathlib import Path
from typing import Any

import jax
import jinja2
from huggingface_hub import ModelCardData

from vit_jax import own_code
from vit_jax.data import jpeg
from vit_jax.inference.onnx_graph import OPSET, weights_path
from vit_jax.messages import InputError, RunError, as_text, printable, say
from vit_jax.tasks import Classification
from vit_jax.workdir import modules
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.code import CODE_FOLDER
from vit_jax.workdir.metadata import read_json
from vit_jax.workdir.modules import spec_of
from vit_jax.workdir.runs import RESULTS_FILE
from vit_jax.workdir.same_outputs import require_same_outputs

_LIBRARIES = {"safetensors": "annotated-vit", "onnx": "onnx", "transformers": "transformers"}
_SPLITS = ("val", "test")


@dataclasses.dataclass(frozen=True)
class Scores:
    values: dict[str, float] = dataclasses.field(default_factory=dict)  # Named SPLIT_SCORE.
    remark: str = "None were recorded with this model."


def card_path(form: str, out: Path) -> Path:
    return out.with_name(f"{out.name}.md") if form == "onnx" else out / "README.md"


def _plain(text: str) -> str:
    """Returns Markdown that shows as this very text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable(text))


def _fenced(code: str, language: str) -> str:
    """Returns a code block that nothing in it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _template(name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("vit_jax.export", ".")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(plain=_plain, fenced=_fenced)
    return environment.get_template(name).render(values)


def _reader_values(model: Any) -> dict[str, Any]:
    """Returns what `reader.py.jinja` needs, to decode a file as this model's `predict` does."""
    fit = model.preprocessing
    reads_whole = model.is_segmenter or fit.values
    draft_side = 0 if reads_whole else round(jpeg.SPARE_DETAIL * fit.reading["side"])
    return {"fit": fit, "draft_side": draft_side, "large_pixels": jpeg.LARGE_PIXELS}


def onnx_snippet(model: Any, file: str, in_int8: bool = False) -> str:
    """Writes the card's Python snippet, which repeats our decoding and `Preprocessing.fit`."""
    return _template(
        "snippet.py.jinja",
        file=repr(file),
        named=bool(model.class_names),
        in_int8=in_int8,
        is_segmenter=model.is_segmenter,
        familiarity=bool(model.familiarity),
        **_reader_values(model),
    )


def card_of(model: Any, form: str, out: Path, scores: Scores, rounding: str = "") -> str:
    """Writes the card's text for the export at `out`. `rounding` says what int8 changed."""
    images = not model.metadata.reads_text
    onnx = form == "onnx"
    code = _code_files(model, out) if form == "safetensors" else []
    return _template(
        "card.md.jinja",
        header=_header(model, form),
        form=form,
        kind=type(model.module).__name__,
        parameters=sum(x.size for key, x in model.weights.items() if key.startswith("params/")),
        outputs=model.task.finished if images else "",
        classes=json.dumps(model.metadata.class_names, ensure_ascii=False),
        scores={
            name: f"{value:,}" if name.endswith("_examples") else as_text(name, value)
            for name, value in scores.values.items()
        },
        remark=scores.remark,
        rounding=rounding,
        familiarity=bool(getattr(model, "familiarity", None)),
        opset=OPSET,
        weights_file=weights_path(out).name if onnx and weights_path(out).exists() else "",
        snippet=onnx_snippet(model, out.name, bool(rounding)) if onnx else "",
        own_module=model.metadata.model["module"] == modules.CUSTOM,
        code=code,
        command=shlex.join([*_command(model), *(f"--code={file}" for file in code)]),
        **(_reader_values(model) if images else {"fit": None}),
    )


def _header(model: Any, form: str) -> str:
    """Returns the YAML from which the Hugging Face Hub learns what a repository holds."""
    pipeline: str | None = None  # The hub has no name for a task of the user's own.
    if model.metadata.reads_text:
        pipeline = "translation"
    elif not model.class_names:
        pipeline = "image-feature-extraction"
    elif model.is_segmenter:
        pipeline = "image-segmentation"
    elif isinstance(model.task, Classification):
        pipeline = "image-classification"
    base = re.match(r"hf:([\w.-]+(?:/[\w.-]+)?)", model.metadata.config.get("init_from", ""))
    return ModelCardData(
        library_name=_LIBRARIES[form],
        pipeline_tag=pipeline,
        base_model=base[1] if base else None,
        tags=["annotated-vit"],
    ).to_yaml(line_break="\n")


def _command(model: Any) -> list[str]:
    if model.metadata.reads_text:
        return ["annotated-vit", "translate", ".", "A sentence."]
    if model.class_names:
        return [
            "annotated-vit",
            "predict",
            ".",
            "image.jpg",
            *(["--out=masks"] if model.is_segmenter else []),
        ]
    return ["annotated-vit", "embed", ".", "image.jpg", "--out=features.npz"]


def _code_files(model: Any, folder: Path) -> list[str]:
    """Lists the export's copies of the files that define the user's classes."""
    task = None if model.metadata.reads_text else own_code.name_of(type(model.task))
    references = filter(own_code.is_reference, jax.tree.leaves([spec_of(model.module), task]))
    names = {Path(reference.rpartition(":")[0]).name for reference in references}
    copies = [file for file in (folder / CODE_FOLDER).rglob("*") if file.name in names]
    # A package of the user's may have a module of the same name, further down.
    depth = {
        name: min((len(x.parts) for x in copies if x.name == name), default=0) for name in names
    }
    return sorted(x.relative_to(folder).as_posix() for x in copies if len(x.parts) == depth[x.name])


def scores_of(model: Any, workdir: Path, precision: str) -> Scores:
    """Returns the run's scores if they still hold for this model, or else scores it again."""
    results = read_json(file) if (file := workdir / RESULTS_FILE).is_file() else {}
    recorded = {
        name: value
        for name, value in results.items()
        if name.partition("_")[0] in _SPLITS and not name.endswith("_raw")
    }
    if not recorded:
        return Scores()
    kind = ""
    if "folds" in results:
        kind = f" They are out-of-fold, from {results['folds']} heads trained like this one."
    if results.get("chosen_by_val"):
        kind = " The weights were chosen by val, so its scores are a little high."
    if not (reason := _difference(model, workdir, results, precision)):
        return Scores(recorded, f"The run recorded these with the same weights and code.{kind}")
    say(f"Scoring the model again for its card, since {reason}.")
    try:
        found = {
            f"{split}_{name}": value
            for split in _SPLITS
            if any(name.startswith(f"{split}_") for name in recorded)
            for name, value in _evaluate(model, split, precision).items()
        }
    except (InputError, RunError) as error:
        say(f"Note: the card has no scores, since that failed: {error}")
        return Scores(
            remark=f"The run's scores are left out, since {reason}, and the model could not be "
            "scored again on the run's held-out data."
        )
    values = {name: found[name] for name in recorded if name in found}
    return Scores(values, f"These were measured at export, since {reason}.{kind}")


def _difference(model: Any, workdir: Path, results: dict[str, Any], precision: str) -> str:
    """Says how the export differs from the model that the run scored, if it may."""
    from vit_jax.workdir.checkpoints import Checkpoints

    metadata = model.metadata
    if precision != "float32":
        return f"this file is in {precision}"
    scored_in = results.get("precision") or metadata.config.get("transfer.precision")
    if scored_in in ("bfloat16", "int8"):
        return f"the run was scored in {scored_in}"
    if [results.get("step")] != Checkpoints(workdir).steps()[-1:]:
        return "the run's last checkpoint is not the one that it scored"
    if not (stored := metadata.witness):
        return "the run has no record of its code"
    reference = ReferenceOutputs(model.module, metadata, model.task)
    try:
        require_same_outputs(reference, stored, model.weights, workdir)
    except InputError:
        return "the model's code has changed"
    # The same outputs do not vouch for the reading of the data, or for a score's definition.
    if not reference.of(model.weights)["files"].items() <= stored["files"].items():
        return "the code is not the run's"
    return ""


def _evaluate(model: Any, split: str, precision: str) -> dict[str, Any]:
    if precision == "float32":
        return model.evaluate(split=split)
    # This model builds the exported graph, and takes one image at a time, as the snippet does.
    return dataclasses.replace(model, precision=precision).evaluate(split=split)
