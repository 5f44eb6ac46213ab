import io
import json
import re
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vit_jax
from tests.support import assert_equal, ctrl_c_at, last_state, loss_of
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.translation import task as translation
from vit_jax.translation.parallel_text import open_parallel, toy_corpus
from vit_jax.translation.task import TextRunner
from vit_jax.translation.tokenizer import Tokenizer
from vit_jax.translation.translator import Translator

PAIRS = {
    "ein Hund": "a dog",
    "eine Katze": "a cat",
    "zwei Hunde": "two dogs",
    "ein Pferd": "a horse",
}
SMALL = {"model.width": 16, "model.depth": 1, "train.epochs": 60, "train.eval_every_epochs": 0}
SMALL |= {"optimizer.learning_rate": 0.02, "model.residual_dropout": 0.01, "data.max_length": 12}
SMALL |= {"runtime.devices": 1, "runtime.tensorboard": False, "data.score_seen": True}


def write(folder, split, sources, targets):
    (folder / f"{split}.de").write_bytes(sources.encode())
    (folder / f"{split}.en").write_bytes(targets.encode())
    return folder


def config(folder):
    return vit_jax.load_config("translate_toy", SMALL | {"data.source": folder})


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for split in ("train", "test"):
        write(folder, split, "\n".join(PAIRS), "\n".join(PAIRS.values()))
    return folder


@pytest.fixture(scope="module")
def translator(corpus, tmp_path_factory):
    vit_jax.train(config(corpus), folder := tmp_path_factory.mktemp("translator"))
    return folder


@pytest.mark.slow
def test_it_overfits_and_resumes_exactly(corpus, translator, tmp_path):
    with ctrl_c_at(7):
        vit_jax.train(config(corpus), tmp_path)
    results = vit_jax.train(config(corpus), tmp_path)
    assert (results["test_exact_match"], results["test_chrf"], results["test_examples"]) == (
        1,
        100,
        4,
    )
    assert_equal(last_state(tmp_path), last_state(translator))


def test_a_tuning_run_scores_the_test_split_only_when_asked(corpus, monkeypatch):
    tuning = config(corpus)
    tuning.data.score_test, tuning.data.val_fraction = False, 0.25
    monkeypatch.setattr(TextRunner, "predict", lambda _, __, x, ___: [("", [0, 0])] * len(x))
    model = Translator({"params/unread": np.zeros(1)}, prepare(tuning).metadata, None)
    assert model.evaluate()["split"] == "val"
    assert model.evaluate(split="test")["examples"] == len(PAIRS)


def test_every_line_in_gives_a_line_out(translator, cli, monkeypatch):
    text = "\ufeffein\tHund\r\n\r\n" + "Hund " * 12 + "\r\n猫 ☃\u2028x\r\neine Katze"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    status, out, err = cli("translate", translator)
    lines = out.split("\n")
    assert (lines[:3], lines[4:]) == (["a dog", "", ""], ["a cat", ""])
    assert status == 2
    assert "line 3: Past this model's limit of 12 tokens" in err


def test_an_endless_line_is_refused_in_little_memory(translator, cli, monkeypatch):
    text = b"Hund " * 4_000_000 + b"\n\n" + b"x" * 100_000
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
    model = vit_jax.load(translator)
    monkeypatch.setattr("vit_jax.cli.translate.named_model", lambda _: model)
    tracemalloc.start()
    status, out, err = cli("translate", "it")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, out, re.findall(r"line (\d): Past", err)) == (2, "\n\n\n", ["1", "3"])
    assert peak < len(text) / 10


def test_an_export_translates_and_commands_name_the_right_kind(translator, trained, tmp_path, cli):
    cli("export", translator, "--format=safetensors", f"--out={tmp_path}/out")
    assert json.loads(cli("evaluate", tmp_path / "out", "--json")[1])["exact_match"] == 1
    assert "needs an image model" in cli("predict", translator, "a.png")[2]
    assert "is an image model" in cli("translate", trained, "Hund")[2]


def test_the_loss_is_a_mean_over_real_tokens(corpus):
    run = prepare(config(corpus))
    state, batch = run.step.initial_state(), run.loader.read(np.arange(4))
    module = run.model.module.clone(residual_dropout=0.0)
    loss = jax.jit(lambda batch: loss_of(module, run.task, state, batch, jax.random.key(0)))
    more = {name: np.pad(batch[name], ((0, 1), (0, 3))) for name in ("source", "targets")}
    plain = loss(batch | {"example_mask": np.ones(4, bool)})
    with_padding = loss(more | {"example_mask": np.ones(5, bool)})
    assert plain.count == with_padding.count == sum(map(len, run.data.splits["train"].targets))
    assert float(with_padding.total) == pytest.approx(float(plain.total), rel=1e-5)


def test_files_as_people_save_them(tmp_path):
    write(tmp_path, "train", "\ufeffein\tHund \r\nzwei\x85Hunde", "a dog\ntwo dogs\n\n")
    pairs = open_parallel(str(tmp_path), ("de", "en"))["train"]
    assert (pairs.sources, pairs.targets) == (["ein Hund", "zwei Hunde"], ["a dog", "two dogs"])


@given(
    st.lists(st.text("aß猫 \t\x85\u2028").filter(str.strip), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.integers(0, 2),
)
def test_any_lines_come_back_in_their_pairs(tmp_path, lines, ending, mark, blanks):
    numbers = [str(number) for number in range(len(lines))]
    write(tmp_path, "train", mark + ending.join(lines) + ending * blanks, "\n".join(numbers))
    pairs = open_parallel(str(tmp_path), ("de", "en"))["train"]
    assert [line.split() for line in pairs.sources] == [line.split() for line in lines]
    assert pairs.targets == numbers


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("a\nb\nc\n", r"train\.de has 3 lines and .*train\.en has 2"),
        ("a\n" + "b " * 50, r"train\.de, line 2"),
    ],
)
def test_uneven_files_and_long_sentences_are_refused(tmp_path, sources, message):
    write(tmp_path, "test", "a", "x")
    with pytest.raises(InputError, match=message):
        prepare(config(write(tmp_path, "train", sources, "x\ny\n")))


def test_a_stray_blank_line_in_each_file_is_refused(tmp_path):
    write(tmp_path, "train", "a\n\nb\nc\nd\n", "A\nB\nC\n\nD\n")
    with pytest.raises(InputError, match=r"train\.de, line 2\n.*train\.en, line 4"):
        open_parallel(str(tmp_path), ("de", "en"))


def test_a_missing_translation_shifts_no_pair(tmp_path):
    write(tmp_path, "train", "a\nb\n\nc\n", "A\n\n\nC\n")
    pairs = open_parallel(str(tmp_path), ("de", "en"))["train"]
    assert (pairs.sources, pairs.targets) == (["a", "c"], ["A", "C"])


def test_files_that_are_no_split_get_a_warning(tmp_path, capsys):
    others = ["test.de.gz", "test.en.txt", "test_2016.de"]
    for name in (*others, "README.md"):
        (tmp_path / name).touch()
    open_parallel(str(write(tmp_path, "train", "a", "x")), ("de", "en"))
    assert re.findall(r"\n  .*/(.*)", capsys.readouterr().err) == others


def test_only_a_line_feed_ends_a_line(tmp_path):
    write(tmp_path, "train", "a\rb\nc\n", "x\ny\rz\n")
    pairs = open_parallel(str(tmp_path), ("de", "en"))["train"]
    assert (pairs.sources, pairs.targets) == (["a b", "c"], ["x", "y z"])


@pytest.mark.parametrize(
    "text",
    ["es sind 3 m² … oder ﬁnf？", "一只红色的猫。", "これは赤い猫です。", "แมวสีแดงตัวใหญ่"],  # noqa: RUF001
)
def test_a_perfect_translation_scores_100_in_any_script(text):
    tokenizer = Tokenizer.learn([text], 100, 50)
    written = tokenizer.decode(tokenizer.encode(text))
    assert written == text
    assert translation.text_scores([written], [text])["bleu"] == pytest.approx(100)


def test_evaluate_takes_a_beam(translator, cli, monkeypatch):
    beams, real = [], TextRunner.search
    monkeypatch.setattr(TextRunner, "search", lambda *x: beams.append(x[-1]) or real(*x[:-1], 5))
    assert (cli("evaluate", translator, "--beam=2")[0], beams) == (0, [2])


def test_a_file_name_in_place_of_its_lines_is_refused(translator, cli, monkeypatch, corpus):
    monkeypatch.chdir(corpus)
    status, output, messages = cli("translate", translator, "test.de")
    assert (status, output) == (2, "")
    assert "< test.de" in messages


def test_long_sentences_are_skipped_on_request(tmp_path, capsys):
    write(tmp_path, "test", "a", "x")
    skipping = config(write(tmp_path, "train", "a\n" + "b " * 50, "x\ny\n"))
    skipping.data.skip_too_long = True
    assert prepare(skipping).data.splits["train"].text.sources == ["a"]
    assert "train.de, line 2" in capsys.readouterr().err


def test_the_toy_corpus_has_unseen_sentences_in_another_order():
    corpus = toy_corpus()
    assert not set(corpus["train"][0]) & set(corpus["test"][0])
    assert all(
        s.split()[0] in ("the", "a") and t.endswith("as")
        for s, t in zip(*corpus["test"], strict=True)
    )


@pytest.mark.slow
@pytest.mark.long
def test_the_toy_config_reaches_95_percent(tmp_path):
    assert vit_jax.train("translate_toy", tmp_path)["test_exact_match"] >= 0.95
