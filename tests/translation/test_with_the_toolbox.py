"""What training, the stored formats and the tools promise, for a translation model."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vit_jax
from tests.fixtures import make
from tests.inference.test_weights import replace_params
from tests.runtime.kernels.test_table import assert_kernels_match
from tests.support import MAIN, ROOT, tiny_flags
from tests.test_interface import assert_offers
from tests.training.test_kills import assert_kills_lose_nothing
from tests.viz.test_tour import shown, visit  # noqa: F401
from vit_jax.messages import InputError
from vit_jax.models import Transformer
from vit_jax.training.build import prepare

STORED = ROOT / "tests/fixtures/format_1/translation"


def test_what_load_gives():
    methods = {
        "translate": "text beam",
        "search": "encoded beam use_cache",
        "evaluate": "source split beam same_subjects",
    }
    assert_offers(vit_jax.load(STORED), "tokenizer", methods)


def test_the_transformers_fields():
    promised = "vocab_size width depth num_heads mlp_ratio activation norm_eps pre_norm "
    promised += "residual_dropout dropout"
    found = " ".join(field.name for field in dataclasses.fields(Transformer))
    assert found.startswith(f"{promised} ")


def test_an_image_config_cannot_become_a_translation_one(cli, colours, tmp_path):
    status, out, err = cli(*tiny_flags(colours, tmp_path / "run"), "--config.task=translation")
    assert (status, out) == (2, "")
    assert "is a key for classification" in err
    assert not (tmp_path / "run").exists()


def test_a_stored_model_translates_as_it_did():
    model = vit_jax.load(STORED)
    assert model.translate("ein Hund", beam=1) == "a dog"


@pytest.mark.slow
def test_an_edit_to_a_translators_variables_changes_its_translations():
    model = vit_jax.load(STORED)
    assert model.translate("ein Hund", beam=1) == "a dog"
    replace_params(model)
    assert model.translate("ein Hund", beam=1) != "a dog"


def test_a_translation_run_with_another_language_is_another_run(tmp_path):
    make.write_data(tmp_path / "data")
    shutil.copy(tmp_path / "data/sentences/train.de", tmp_path / "data/sentences/train.fr")
    config = make.arguments("sentences", tmp_path / "data", tmp_path)[0]
    workdir = tmp_path / "run"
    experiment = prepare(config)
    workdir.mkdir()
    experiment.metadata.write(workdir)
    experiment.data.write_records(workdir)
    (workdir / "metrics.jsonl").touch()
    config.data.source_language = "fr"
    with pytest.raises(InputError, match=r"data\.source_language: 'de' -> 'fr'"):
        vit_jax.train(config, workdir)


def repeated_sentences(folder, val=""):
    """Returns the data of a corpus that has each of its 30 sentences twice."""
    for language in ("de", "en"):
        lines = [f"{language} satz {n % 30}\n" for n in range(60)]
        (folder / f"train.{language}").write_text("".join(lines))
        if val:
            (folder / f"val.{language}").write_text(f"{language} {val}\n")
    keys = {"data.source": folder, "data.vocab_size": 40}
    return prepare(vit_jax.load_config("translate_toy", keys)).data


def test_repeated_sentences_stay_together(tmp_path):
    train, val = (x.text.sources for x in repeated_sentences(tmp_path).splits.values())
    assert (len(val), set(train) & set(val)) == (6, set())


def test_a_sentence_in_a_given_val_leaves_train(tmp_path):
    data = repeated_sentences(tmp_path, val="satz 7")
    train = data.splits["train"].text.sources
    assert (data.left_out, len(train)) == ({"copies_left_out": 2}, 58)
    assert "de satz 7" not in train


class PostNorm(nn.Module):
    """A Transformer with the image models' signature. Some of its tokens are padding."""

    @nn.compact
    def __call__(self, x, *, train):
        tokens = jnp.abs(4 * x[:, 0, :6, 0]).astype(int) % 9
        return Transformer(9, width=8, depth=1, num_heads=2)(tokens, tokens[:, :4], train=train)


def test_cpu_kernels_match_the_plain_transformer(monkeypatch):
    assert_kernels_match(PostNorm(), "matmul standardize attention stored", monkeypatch)


@pytest.mark.slow
@pytest.mark.long
def test_kills_at_random_moments_lose_nothing(tmp_path, monkeypatch):
    options = {"data.train_limit": 64 * 10, "data.eval_limit": 4, "train.checkpoint_every": 1}
    flags = [f"--config.{key}={value}" for key, value in options.items()]

    def command(workdir):
        return [*MAIN, "--config=translate_toy", f"--workdir={workdir}", *flags]

    assert_kills_lose_nothing(command, 5, tmp_path, monkeypatch)


@pytest.mark.slow
def test_a_translation_shows_its_three_kinds_of_attention(visit, cli, tmp_path):  # noqa: F811
    short = {"train.epochs": 1, "data.train_limit": 512, "data.eval_limit": 8}
    config = vit_jax.load_config("translate_toy", short | {"runtime.tensorboard": False})
    vit_jax.train(config, run := tmp_path / "run")
    sentences = ["the cat follows a happy dog", "a dog"]
    assert cli("explain", run, *sentences, f"--out={tmp_path}/a.html")[0] == 0
    page, model = visit((tmp_path / "a.html").read_text()), vit_jax.load(run)
    assert page.inner_text("#translation") == model.translate(sentences[0])

    source = model.tokenizer.encode(sentences[0])
    inputs = [2, *model.search([source], 5)[0][:-1]]
    arrays = jax.numpy.array([source]), jax.numpy.array([inputs])
    _, sown = model.module.apply(model.variables, *arrays, train=False, mutable="intermediates")
    last = model.module.depth - 1
    for kind, block, name in [("encoder", "encoder", "attn"), ("cross", "decoder", "cross")]:
        page.focus(f"#{kind} [role=application]")
        page.keyboard.press("ArrowRight")
        weights = np.array(sown["intermediates"][f"{block}_{last}"][name]["attention"][0])
        assert shown(page, f"#{kind} .weight") == pytest.approx(weights[0, 0, 0, 1], rel=1e-3)
    assert shown(page, "#decoder .weight") == 1
    page.get_by_label("a dog", exact=True).check()
    assert page.locator("#encoder tbody").first.locator("tr").count() < len(source)
