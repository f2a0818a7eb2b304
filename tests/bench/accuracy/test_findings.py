from support import FINDINGS, QUICK, command, json_lines


def test_it_scores_each_way_of_learning_and_the_peers(backbone, findings, tmp_path):
    settings = QUICK | {"backbone": str(backbone), "epochs": 0, "depth": "all"}
    (config := tmp_path / "config.toml").write_text(
        "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    )
    flags = ["--test", findings / "test.csv", "--group-by", "patient", "--config", config]
    flags += ["--tasks", 2, "--probe", f"local-dir:{backbone}", "--json"]
    (rows,) = json_lines(command("bicrcl-bench", "findings", findings / "train.csv", *flags))
    assert [len(row["aurocs"]) for row in rows] == [1, 2, 2, 2, 2, 1]
    assert all(sorted(row["aurocs"][-1]) == FINDINGS and row["mean"] > 70 for row in rows)
    assert len(rows[1]["aurocs"][0]) == 2 and rows[1]["fall"] >= 0 and rows[0]["fall"] is None
