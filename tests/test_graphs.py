import shutil

from graphs.contents import FOLDER, sources, stale_files
from graphs.dot import THICK


def test_the_files_are_current():
    assert stale_files(FOLDER) == [], "run `python -m graphs`"


def test_changed_missing_and_left_over_files_are_noticed(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    before = set(stale_files(tmp_path))
    shutil.copy(tmp_path / "stage0.svg", tmp_path / "stage1.svg")
    shutil.copy(tmp_path / "stage0.txt", tmp_path / "stage1.txt")
    (tmp_path / "stage0.txt").rename(tmp_path / "old.txt")
    assert set(stale_files(tmp_path)) == before | {
        "old.txt",
        "stage0.txt",
        "stage1.svg",
        "stage1.txt",
    }


def test_fused_pictures_have_a_thick_arrow_for_each_pass():
    files = sources()
    passes = {
        "stage0": 1,
        "stage1": 2,
        "stage1_inference": 2,
        "layer_forward": 3,
        "layer_backward": 5,
    }
    assert {name: files[f"{name}.fused.svg"].count(THICK) for name in passes} == passes
