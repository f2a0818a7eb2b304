from bicrcl.data.datasets import read_dataset
from bicrcl_bench.accuracy.gate import FindingsTrial
from bicrcl_bench.cli import text
from support import CLASSES, QUICK, command, findings_table, json_lines, write_classes


def test_it_counts_refusals_of_each_kind(backbone, tmp_path):
    settings = QUICK | {"backbone": str(backbone), "epochs": 0}
    (config := tmp_path / "config.toml").write_text(
        "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    )
    data = write_classes(tmp_path / "data", CLASSES[:3], 60)
    site = write_classes(tmp_path / "site", CLASSES[:2], 6, "site")
    flags = ["--config", config, "--reference", 6, "--draws", 2, "--site", site, "--json"]
    (found,) = json_lines(command("bicrcl-bench", "gate", data, *flags))
    assert (found["learnt"], found["reference"]) == (81, 18)
    assert text.gate(found).startswith("81 learnt and 18 reference images; 2 lessons each")
    refused = {name: counts["refused"] for name, counts in found["lessons"].items()}
    assert len(refused) == 8 and refused == {name: 2 * ("honest" not in name) for name in refused}
    assert "lower --reference" in command("bicrcl-bench", "gate", site, status=2).stderr


def test_it_teaches_lessons_of_several_findings(backbone, tmp_path):
    images = read_dataset(findings_table(tmp_path, count=200), multi_label=True).part("train")
    settings = QUICK | {"backbone": str(backbone), "epochs": 0}
    trial = FindingsTrial(images, 10, 15, 0, settings)
    assert (len(trial.reference), trial.learnt, len(trial.pool)) == (40, 60, 100)
    refused = {name: trial.refusals(draw, 1)["refused"] for name, draw in trial.kinds().items()}
    assert refused == {name: "honest" not in name for name in refused}
