"""The file of labels, while people edit it and rename its images. No model is needed."""

import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

import vit_jax
from tests.labelling.spreadsheet import Spreadsheet
from tests.support import save, scene
from vit_jax.datasets.sources import open_source
from vit_jax.labelling import sheet
from vit_jax.messages import InputError


class Project:
    """A folder of the images 0.png to 3.png, with their file of labels."""

    def __init__(self, folder):
        self.images = folder / "images"
        self.file = folder / "labels.csv"
        self.session = None
        for number in range(4):
            save(scene(number, 8), self.images / f"{number}.png")

    def start(self, **options):
        if self.session:
            self.session.close()
        self.session = vit_jax.Labelling(self.images, self.file, **options)
        for name in {"cat", "dog"} - set(self.session.sheet.classes):
            self.session.add_class(name)
        return self.session

    def open(self):
        return Spreadsheet(self.file)

    def labels(self):
        self.session.summary()
        return self.open().labels()

    def notices(self):
        return "\n".join(notice["text"] for notice in self.session.summary()["notices"])

    def trained_on(self, kind="required"):
        (found,) = open_source(str(self.file), labels=kind).values()
        return {Path(path).name: found.label(row) for row, path in enumerate(found.ids)}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    if project.session:
        project.session.close()


@pytest.fixture
def session(project):
    return project.start()


CAT = ("cat", "labelled")
DOG = ("dog", "labelled")


# Requests.


def test_to_set_a_tag_twice_is_to_set_it_once(project):
    session = project.start(tags=True)
    session.label([0], "cat")
    session.label([0], "cat")
    assert project.labels() == {"0.png": CAT}


def test_taking_off_an_accepted_tag_leaves_the_others_accepted(project):
    session = project.start(tags=True)
    session.accept([0], "cat;dog")
    session.unlabel([0], "cat")
    assert project.labels() == {"0.png": ("dog", "accepted")}


def test_tags_are_the_users_own_once_each_is_confirmed(project):
    session = project.start(tags=True)
    session.accept([0], "cat;dog")
    session.label([0], "cat")
    assert project.labels() == {"0.png": ("cat;dog", "accepted")}
    project.start().label([0], "dog")
    assert project.labels() == {"0.png": ("cat;dog", "labelled")}


def test_an_undo_keeps_the_same_label_from_another_tab(project, session):
    first = session.label([0], "cat")
    session.label([0], "cat")
    assert session.undo(first) == []
    assert project.labels() == {"0.png": CAT}


def test_a_removed_image_comes_back_as_it_was(project, session):
    session.accept([0], "cat")
    session.mark([0], "removed")
    project.start().restore([0])
    assert project.labels() == {"0.png": ("cat", "accepted")}


# Edits.


def test_an_edit_back_to_an_earlier_label_stands(project, session):
    session.label([0], "cat")
    session.label([0], "dog")
    project.open().edit("0.png", label="cat").save()
    session.label([1], "dog")
    assert project.labels() == {"0.png": CAT, "1.png": DOG}


def test_the_user_is_told_of_an_edit_and_can_undo_it(project, session):
    session.label([0], "cat")
    project.open().edit("0.png", label="dog").save()
    (notice,) = session.summary()["notices"]
    assert "0.png was 'cat', and is 'dog'" in notice["text"]
    session.undo(notice["undo"])
    assert project.labels() == {"0.png": CAT}


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_old_copy_erases_no_newer_label(project, session, is_stopped):
    old = project.open()
    session.label([0], "cat")
    if is_stopped:
        session.close()
    old.edit("1.png", label="dog").save(delimiter=";")
    if is_stopped:
        project.start()
    assert project.labels() == {"0.png": CAT, "1.png": DOG}
    assert "1 newer label(s) were kept" in project.notices()


def test_an_edit_that_is_saved_again_does_not_undo_a_later_label(project, session):
    spreadsheet = project.open().edit("0.png", label="cat")
    spreadsheet.save()
    session.label([0], "dog")
    spreadsheet.save()
    assert project.labels() == {"0.png": DOG}


def test_a_copy_without_its_version_is_taken_as_it_is(project, session):
    backup = project.open()
    backup.header.pop()
    for row in backup.rows:
        row.popitem()
    session.label([0], "cat")
    backup.save()
    assert project.labels() == {}


def test_a_file_that_is_still_being_saved_is_waited_for(project, session, monkeypatch):
    monkeypatch.setattr(sheet, "time", time)
    monkeypatch.setattr(sheet, "QUIET_SECONDS", 0.4)
    session.label([3], "cat")
    lines = project.file.read_text().splitlines(keepends=True)
    with open(project.file, "w") as file:
        file.writelines(lines[:3])
        file.flush()
        rest = threading.Timer(0.02, lambda: (file.writelines(lines[3:]), file.flush()))
        rest.start()
        assert session.having("cat") == [3]
        rest.join()


def test_a_deleted_row_stays_out_after_a_restart(project, session):
    session.label([0], "cat")
    project.open().delete("0.png").save()
    project.start().label([1], "dog")
    assert "0.png" not in project.file.read_text()
    assert project.session.having(status="removed") == [0]


def test_an_image_that_came_after_a_copy_was_made_is_not_taken_for_deleted(project, session):
    old = project.open()
    save(scene(9, 8), project.images / "9.png")
    project.start().label([4], "cat")
    old.save()
    assert project.labels() == {"9.png": CAT}


def test_a_second_row_adds_its_tags_and_its_note(project):
    project.start(tags=True).label([0], "cat")
    project.open().append(path="images/0.png", tags="dog", note="two").save()
    assert project.trained_on("tags") == {"0.png": "cat;dog"}
    project.start()
    assert project.labels() == {"0.png": ("cat;dog", "labelled")}
    assert project.open().row("0.png")["note"] == "two"


def test_a_second_row_with_another_class_is_refused_by_both_readers(project, session):
    session.label([0], "cat")
    project.open().append(path="images/0.png", label="dog").save()
    for read in (project.start, project.trained_on):
        with pytest.raises(InputError, match="'cat' on line 2 and 'dog' on line 6"):
            read()


def test_a_corrected_suggestion_is_the_users_own(project, session):
    session.accept([0, 1], "cat")
    project.open().edit("0.png", label="dog").save()
    (found,) = open_source(str(project.file)).values()
    assert found.columns["accepted"].tolist() == [False, True]
    assert project.labels() == {"0.png": DOG, "1.png": ("cat", "accepted")}


@pytest.mark.parametrize("header", ["latitude", "error", "", "=A1"])
@pytest.mark.parametrize("cell", ["-33.87", "=B2", "'-5", " two\nlines ", 'a, "b"; -c'])
def test_the_users_cells_stay_as_they_were(project, session, header, cell):
    project.open().edit("0.png", **{header: cell}).save()
    session.label([0], "cat")
    assert project.open().row("0.png")[header] == cell
    assert project.trained_on() == {"0.png": "cat"}


def test_the_users_title_order_and_paths_stay_as_they_were(project, session):
    spreadsheet = project.open().edit("0.png", path=str(project.images / "0.png"))
    spreadsheet.rows.reverse()
    spreadsheet.header.reverse()
    spreadsheet.save()
    project.file.write_text("My pets\n" + project.file.read_text("utf-8-sig"))
    session.label([0], "cat")
    title, header, first, *_, last = project.file.read_text().splitlines()
    assert title == "My pets"
    assert header.endswith(",label,path")
    assert first.endswith(",images/3.png")
    assert last.endswith(f",cat,{project.images}/0.png")


def test_a_typed_label_cannot_run_as_a_formula(project, session):
    project.open().edit("0.png", label="=1+1").save()
    assert project.labels() == {"0.png": ("'=1+1", "labelled")}


@pytest.mark.parametrize("typed", ["cat; dog", "dog|cat", " dog ;cat;;dog"])
def test_the_page_and_training_split_tags_alike(project, typed):
    session = project.start(tags=True)
    project.open().edit("0.png", tags=typed).save()
    assert project.trained_on("tags") == {"0.png": "cat;dog"}
    assert session.having("cat") == session.having("dog") == [0]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"label": "cat;dog"}, "line 3 has the label 'cat;dog'"),
        ({"label_status": "labeled"}, "line 3 has the label_status 'labeled'"),
        ({"path": ""}, "line 3 has no path"),
    ],
)
def test_a_typo_is_shown_and_nothing_is_saved_over_it(project, session, cells, cause):
    correct = project.open()
    project.open().edit("1.png", **cells).save()
    typed = project.file.read_bytes()
    assert cause in session.summary()["file_problem"]
    with pytest.raises(InputError, match=cause):
        session.label([0], "cat")
    assert project.file.read_bytes() == typed
    correct.save()
    session.label([0], "cat")
    assert not session.summary()["tags"]


def test_the_header_tags_turns_classes_into_tags(project, session):
    project.open().edit("1.png", label="cat;dog").save()
    project.file.write_text(project.file.read_text().replace("label,", "tags,", 1))
    assert session.having("dog") == [1]


def test_a_semicolon_in_a_source_asks_for_the_flag(project, tmp_path):
    table = tmp_path / "mine.csv"
    table.write_text("path,label\nimages/0.png,cat\nimages/1.png,cat;dog\n")
    with pytest.raises(InputError, match="add --tags"):
        vit_jax.Labelling(table, project.file)
    with vit_jax.Labelling(table, project.file, tags=True) as session:
        assert session.having("cat") == [0, 1]


@pytest.mark.parametrize("top", ["My birds,,,\n,,,\n", "sep=,\n", ""])
def test_a_released_file_opens_whole(project, top):
    project.file.write_text(
        f"{top}Path,Label,Label Status,Audited,note\n"
        "images/0.png,jay,accepted,,'-5\n"
        "images/1.png,'=jay,labelled,label,\n"
        "images/2.png,jay,removed,,\n"
        "images/gone.png,,none,,\n"
    )
    project.file.with_name(".labels.csv.classes").write_text('["owl", "jay", "=jay"]')
    session = project.start()
    found = [(x["name"], x["label"], x["status"], x["audited"]) for x in session.images(range(5))]
    assert found == [
        ("0.png", "jay", "accepted", ""),
        ("1.png", "=jay", "labelled", "label"),
        ("2.png", "jay", "removed", ""),
        ("gone.png", "", "none", ""),
        ("3.png", "", "", ""),
    ]
    assert session.sheet.classes[:3] == ["owl", "jay", "=jay"]
    assert "images/0.png,jay,accepted,,'-5," in project.file.read_text()


@pytest.mark.parametrize("name", [".labels.csv.classes", ".labels.csv.history"])
def test_another_file_in_the_place_of_a_hidden_one_is_not_replaced(project, name):
    project.file.with_name(name).write_text("my notes")
    with pytest.raises(InputError, match="will not be overwritten"):
        project.start()


def test_a_history_that_a_kill_cut_short_loses_no_label(project, session):
    session.label([0], "cat")
    history = project.file.with_name(".labels.csv.history")
    history.write_bytes(history.read_bytes()[:-9])
    project.start().label([1], "dog")
    project.start()
    assert project.labels() == {"0.png": CAT, "1.png": DOG}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice Calc")
def test_libreoffice_saves_an_old_copy_with_an_edit_and_nothing_is_lost(project, session, tmp_path):
    def convert(file, to, *more):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", *more, "--convert-to", to, file]
        subprocess.run([*command, "--outdir", tmp_path], check=True, timeout=120)

    for number, name in enumerate(["=1+1", "Elster, groß"]):
        session.add_class(name)
        session.label([number], name)
    session.accept([2], "cat")
    project.open().edit("0.png", latitude="-33.87").save()
    session.summary()
    convert(project.file, "fods", "--infilter=CSV:44,34,76")  # Commas, quotes and UTF-8.
    session.label([3], "cat")
    (project.images / "1.png").rename(project.images / "renamed.png")
    workbook = project.file.with_suffix(".fods")
    workbook.write_text(workbook.read_text("utf-8").replace(">cat<", ">dog<", 1), "utf-8")
    convert(workbook, "csv:Text - txt - csv (StarCalc):59,34,76")  # With semicolons.
    assert ";dog;accepted;" in project.file.read_text("utf-8").replace('"', "")

    session.summary()
    expected = {"0.png": "=1+1", "renamed.png": "Elster, groß", "2.png": "dog", "3.png": "cat"}
    assert project.trained_on() == expected
    assert session.having(status="labelled") == [0, 1, 2, 3]
    assert project.open().row("0.png")["latitude"] == "-33.87"


# Images that are renamed or deleted.


def test_a_label_follows_its_image_while_the_page_is_open(project, session):
    session.label([0], "cat")
    (project.images / "new").mkdir()
    (project.images / "0.png").rename(project.images / "new/tom.png")
    assert project.labels() == {"tom.png": CAT}


def test_training_follows_a_renamed_image_by_itself(project, session):
    session.label([0], "cat")
    (project.images / "0.png").rename(project.images / "tom.png")
    assert project.trained_on() == {"tom.png": "cat"}


def test_labels_follow_a_renamed_folder(project, session):
    session.label([0], "cat")
    session.close()
    project.images = project.images.rename(project.images.with_name("pets"))
    project.start()
    assert [row["path"] for row in project.open().rows] == [f"pets/{n}.png" for n in range(4)]
    assert project.labels() == {"0.png": CAT}


def test_labels_follow_images_that_take_each_others_names(project, session):
    session.label([0], "cat")
    session.label([1], "dog")
    for old, new in (("0", "spare"), ("1", "0"), ("spare", "1")):
        (project.images / f"{old}.png").rename(project.images / f"{new}.png")
    assert project.trained_on() == {"0.png": "dog", "1.png": "cat"}
    assert project.labels() == {"0.png": DOG, "1.png": CAT}


def test_an_image_that_is_saved_over_another_does_not_get_its_label(project, session):
    session.label([0], "cat")
    session.label([1], "dog")
    (project.images / "0.png").replace(project.images / "1.png")
    assert project.labels()["1.png"] == CAT
    assert session.missing() == [1]


def test_an_edited_image_keeps_its_label(project, session):
    session.label([0], "cat")
    save(scene(0, 16), project.images / "0.png")
    project.start()
    assert project.labels() == {"0.png": CAT}
    assert "were edited" in project.notices()


def test_sorting_only_some_columns_moves_no_label(project, session):
    session.label([0], "cat")
    spreadsheet = project.open()
    checksums = [row["image_checksum"] for row in spreadsheet.rows]
    spreadsheet.rows.reverse()
    for row, checksum in zip(spreadsheet.rows, checksums, strict=True):
        row["image_checksum"] = checksum
    spreadsheet.save()
    assert project.trained_on() == {"0.png": "cat"}


def test_a_deleted_image_is_shown_as_missing_until_it_is_removed(project, session):
    session.label([0, 1], "cat")
    (project.images / "0.png").unlink()
    assert session.missing() == [0]
    assert project.labels() == {"0.png": CAT, "1.png": CAT}
    session.mark([0], "removed")
    assert session.missing() == []
    assert project.trained_on() == {"1.png": "cat"}
