import json
import re

import pytest
from PIL import Image

from capsule_models import demo, trainer
from capsule_models.experiments import ABLATIONS
from capsule_models.run import Run

from .support import TINY, cli, flags


def table(text):
    rows = [line.strip().strip("|").split("|") for line in text.splitlines() if line[:2] == "| "]
    return [[cell.strip() for cell in row] for row in rows[1:]]


def test_evaluate_repeats_the_last_line(digits_run, capsys):
    assert cli("evaluate", digits_run, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["test_accuracy"] == Run(digits_run).read_metrics()[-1]["test_accuracy"]
    assert sum(map(sum, result["confusion"])) == result["images"] == 362


def test_predict_reads_files_as_training_did(digits_run, tmp_path, capsys):
    task = trainer.load(digits_run)
    pixels = trainer.load_data(task.config).test.pixels[:4]
    paths = [tmp_path / f"{i}.png" for i in range(4)]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image[0].numpy()).convert("RGB").save(path)
    assert cli("predict", digits_run, *paths, "--json") == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for line, scores in zip(lines, task.predict(pixels), strict=True):
        assert list(line["scores"].values()) == pytest.approx(scores.tolist())
        assert line["class"] == str(scores.argmax().item())


def test_a_users_folder_from_training_to_pictures(image_root, tmp_path, capsys):
    out, settings = tmp_path / "run", flags({**TINY["matrix-caps"], "crop": 16, "size": 16})
    data = "--dataset", "folder", "--data-dir", image_root, "--batch-size", 8
    assert cli("train", "matrix-caps", *data, "--steps", 80, "--out", out, *settings) == 0
    capsys.readouterr()
    assert cli("evaluate", out, "--crops", 5) == 0
    assert table(capsys.readouterr().out) == [
        [name, "2", "100.00%"] for name in (r"$\blue$", "[bold]red")
    ]
    assert cli("predict", out, image_root / "[bold]red" / "1.png") == 0
    assert capsys.readouterr().out.split("\t")[1] == "[bold]red"
    assert cli("plot", out) == 0
    for name in ("curves", "confusion", "parse-tree"):
        with Image.open(out / f"{name}.png") as picture:
            assert len(picture.getcolors(1 << 24)) > 50


def test_ablations_end_in_a_table(norb_root, tmp_path, capsys):
    settings = flags({**TINY["matrix-caps"], "size": 16, "crop": 16, "batch_size": 50})
    command = "experiment", "ablations", "--data-dir", norb_root, "--out", tmp_path, "--steps", 1
    assert cli(*command, *settings) == 0
    rows = table(capsys.readouterr().out)
    configs = [Run(folder).read_config()[0].settings() for folder in tmp_path.iterdir()]
    ran = {(c["iterations"], c["pose"], c["loss"], c["coordinates"]) for c in configs}
    assert ran == set(ABLATIONS) and len(rows) == 9
    error = 1 - Run(tmp_path / "3-matrix-spread").read_metrics()[-1]["test_accuracy"]
    assert rows[2] == ["3", "matrix", "spread", "yes", "1", f"{error:.1%}", "1.8%"]


def test_capsules_stop_once_they_equal_the_cnn(norb_root, tmp_path, capsys):
    """These images say nothing of their class, so both models stay at exactly chance."""
    settings = flags({**TINY["matrix-caps"], "size": 16, "crop": 16, "eval_every": 1})
    command = "experiment", "azimuth", "--data-dir", norb_root, "--out", tmp_path, "--steps", 3
    for resume in ([], ["--resume"]):
        assert cli(*command, *settings, *resume) == 0
        assert table(capsys.readouterr().out) == [
            ["cnn", "3", "80.0%", "80.0%", "3.7%", "20.0%"],
            ["matrix-caps", "1", "80.0%", "80.0%", "3.7%", "13.5%"],
        ]
    Image.new("L", (96, 96)).save(image := tmp_path / "view.png")
    assert cli("predict", tmp_path / "cnn", image) == 1
    assert "stereo" in capsys.readouterr().err
    assert cli("predict", tmp_path / "cnn", image, "--right", image) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train capsnet --epochs 0", "epochs must be an integer, 1 or more, got 0"),
        ("train capsnet --learning-rate nan", "learning_rate must be a finite number"),
        ("train cnn --iterations 2", "cnn has no setting 'iterations'"),
        ("train matrix-caps --set pose=tensor", "pose must be one of matrix, vector"),
        ("train matrix-caps --set coordinates=no", "coordinates must be true or false"),
        ("train capsnet --set model=cnn", "model"),
        ("train capsnet --set crop=12", "at least 17"),
        ("train capsnet --set crop=99", "crop must be at most size"),
        ("train capsnet --split azimuth", "needs smallnorb or norb"),
        ("train capsnet --dataset folder --data-dir nowhere", "nowhere is not a folder"),
        ("train capsnet --dataset mnist", "train-images-idx3-ubyte.gz is missing"),
        ("train capsnet --device abacus", "'abacus' cannot be used"),
        ("experiment ablations --loss margin", "sets loss itself"),
        ("evaluate nowhere", "nowhere is not a run"),
    ],
)
def test_bad_input_gets_one_line_and_no_run(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_demo(monkeypatch, capsys):
    monkeypatch.setitem(demo._NETWORK, "primary_types", 4)
    assert cli("demo", "--epochs", 4) == 0
    out = capsys.readouterr().out
    assert "dynamic_routing" in out
    assert len(re.findall(r"\d ms", out)) == 3
    assert float(re.search(r"Test accuracy ([\d.]+)%", out)[1]) > 85
