import contextlib
import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError

EXPECTED = [("a/1.png", "007"), ("a/2.png", "NA")]


def read(folder, data, kind="required", **options):
    (folder / "labels.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    source = open_source(str(folder / "labels.csv"), "", kind, TableOptions(**options))
    return {
        name: [
            (p.removeprefix(f"{folder}/"), s.class_names[c])
            for p, c in zip(s.ids, s.labels, strict=True)
        ]
        for name, s in source.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.png,007\na/2.png,NA\n",
        "\ufeffFile Name;Class\r\na\\1.png;007\r\n;\r\n\r\na\\2.png;NA",
        "My birds, 2026\n\nLABEL\tnote\tIMAGE\nNA\t\ta/2.png\n007\tx, y\t./a/1.png\n",
        'sep=,\npath, label,\n"a/1.png", "007",\na/2.png , NA ,\n',
        "a/1.png,007\na/2.png,NA\n",
        'path,label,note\na/1.png,007\u200b,"dim,\nsmall, far, old"\na/2.png,\ufeffNA\xa0,\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == {"all": EXPECTED}


def test_ids_find_their_files_unless_several_fit(tmp_path):
    for name in ("train/3.png", "train/4.jpg", "test/3.png", "test/5.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"3 fits several images"):
        read(tmp_path, "id,label\n3,a\n4,b\n")
    assert read(tmp_path, "image_id,breed\n4,b\n") == {"all": [("train/4.jpg", "b")]}
    (table := tmp_path / "train.csv").write_text("id,label\n3,a\n4.jpg,b\n5,b\n")
    found = [name.removeprefix(f"{tmp_path}/") for name in open_source(str(table))["all"].ids]
    assert found == ["5", "train/3.png", "train/4.jpg"]  # The first is reported as missing.


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Image Index,Finding Labels\na,hat|scarf\nb,\nc,scarf", {}),
        ("path,tags\na,hat scarf\nb,\nc,scarf", {"tag_separator": "space"}),
        ("""path,tags\na,"['hat', 'scarf']"\nb,[]\nc,"[""scarf""]\"""", {}),
        (
            'annotator,choice,id,image\n1,"{""choices"": [""hat"", ""scarf""]}",1,a'
            "\n1,,2,b\n1,scarf,3,c",
            {},
        ),
        ("ImageID,Label,Confidence\na,hat,1\na,scarf,1\nb,hat,0\nc,hat,0\nc,scarf,1", {}),
        ("path,hat,scarf\na,1,1\nb,-1,-1\nc,-1,1", {}),
        ("path,url,hat,scarf\na,u1,1,1\nb,u2,0,0\nc,u3,0,1", {}),
        ("path,hat,scarf\na,1.0,-1.0\nb,,0.0\nc,,1.0", {"minus_one": "yes"}),
        (
            "path,hat,scarf,blurred,site\na,1,1,0,x\nb,0,0,1,y\nc,0,1,1,z",
            {"label_column": "hat,scarf"},
        ),
    ],
)
def test_the_common_forms_of_tags(tmp_path, text, options):
    found = read(tmp_path, text, "tags", **options)
    assert found == {"all": [("a", "hat;scarf"), ("b", ""), ("c", "scarf")]}


@pytest.mark.parametrize(
    ("text", "kind", "key", "value", "labels"),
    [
        ("path,species,site\na,owl,north", "required", "label_column", "species", "owl"),
        ("path,species,site\na,owl,north", "optional", "label_column", "species", "owl"),
        ("path,label_1,category\na,owl,checked", "required", "label_column", "label_1", "owl"),
        ("path,car,train\na,1,1", "tags", "split_column", "none", "car;train"),
        ("path,label,fixed\na,cat,owl\nb,owl,owl", "required", "label_column", "fixed", "owl"),
        ("path,tags\na,red car", "tags", "tag_separator", "space", "car;red"),
        ("path,hat,scarf\na,-1,1\nb,0,0", "tags", "minus_one", "no", "scarf"),
        ("path,label,partition\na,owl,0", "required", "split_column", "none", "owl"),
        ("scan,label\na,owl", "required", "path_column", "scan", "owl"),
    ],
)
def test_an_unclear_table_is_refused_with_the_key_that_settles_it(
    tmp_path, text, kind, key, value, labels
):
    with pytest.raises(InputError, match=rf"(?s)columns are: {text.split(',')[0]}, .*data\.{key}="):
        read(tmp_path, text, kind)
    assert read(tmp_path, text, kind, **{key: value})["all"][0] == ("a", labels)


def test_a_tag_may_be_called_target(tmp_path):
    assert read(tmp_path, "path,bow,target\na,1,1", "tags") == {"all": [("a", "bow;target")]}


def test_a_column_that_denies_tags_must_be_named(tmp_path):
    with pytest.raises(InputError, match="present may say whether"):
        read(tmp_path, "path,label,present\na,hat,1\na,scarf,0", "tags")


def test_a_table_in_each_split(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "_classes.csv").write_text("filename, hat, scarf\na.jpg, 1, 1\n")
    source = open_source(str(tmp_path), labels="tags")
    assert {name: x.label(0) for name, x in source.items()} == dict.fromkeys(
        ("train", "val"), "hat;scarf"
    )


def test_a_workbook_is_refused(tmp_path):
    (tmp_path / "labels.xlsx").touch()
    with pytest.raises(InputError, match="Save it as CSV"):
        open_source(str(tmp_path / "labels.xlsx"))


@pytest.mark.parametrize(
    ("header", "train", "val"),
    [
        ("split", "Train", "validation"),
        ("partition", "train", "val"),
        ("is_valid", "False", "True"),
    ],
)
def test_a_split_column(tmp_path, header, train, val):
    text = f"path,label,{header}\na/1.png,007,{train}\na/2.png,NA,{val}\n"
    assert read(tmp_path, text) == {"train": EXPECTED[:1], "val": EXPECTED[1:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.png,a\n2.png,\n", "line 3 has no label"),
        ("path,label\n1.png,tabby, cat\n", "line 2 has more cells"),
        ("path,label\n1.png,a\n1.png,b\n", "'a' on line 2 and 'b' on line 3"),
        ('path,label\n1.png,"a\n2.png,b\n', "line break"),
        ('id,label,note\n0,a\n1,b,"dim\n2,a\n3,b\n', "line 3 opens a quote"),
        ("id,partition\n1,train\n2,test\n", "has no labels"),
        ("number,breed\n1,a\n", "no header row"),
        ('path,label,note\n1.png,a,"dim\n2.png,b,ok\n', "line 2 opens a quote"),
        ('note,path,label\n"dim,1.png,a\nok,2.png,b\n5",3.png,b', "line 2 opens a quote"),
        ('id,label,note\n0,a,ok\n1,a,"dim\n2,b,ok\n3,b,5"', "line 3 opens a quote"),
        ("path,label\n1.png,é\n".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_doubtful_tables_are_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(
    st.text("ab,; \"'=0猫", min_size=1).filter(lambda s: s == " ".join(s.split())),
    st.sampled_from(",;\t"),
)
def test_any_label_that_a_writer_saves_comes_back(tmp_path, label, separator):
    with open(file := tmp_path / "written.csv", "w", newline="", encoding="utf-8") as out:
        csv.writer(out, delimiter=separator).writerows([("path", "label"), ("1.png", label)])
    assert read(tmp_path, file.read_bytes()) == {"all": [("1.png", label)]}


@given(st.binary())
def test_any_bytes_give_rows_or_our_error(tmp_path, data):
    with contextlib.suppress(InputError):
        assert read(tmp_path, b"path,label\n" + data)["all"]
