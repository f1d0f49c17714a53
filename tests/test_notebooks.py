import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers import TINY

import watchstep
from watchstep import InputError
from watchstep.cli import main
from watchstep.notebook import demo, execute, results, sources
from watchstep.notebook_run import TYPES
from watchstep.sim.mujoco.playback import OnnxPolicy, walk

NOTEBOOKS = {source.name[:2]: source for source in sources()}


SMALL = {
    "01": {"robots": 20, "seconds": 4, "terrains": ["stones"]},
    "02": {"epochs": 2, "horizon": 3},
    "03": {"settings": json.loads(json.dumps(TINY.flat()))},
    "04": {"robots": 30, "seconds": 3, "longest_horizon": 2},
    "05": {"seconds": 1, "trials": 1},
}


def printed(folder, number, then="", **parameters):
    """What a notebook prints. `then` is one more cell, as a user would add it."""
    notebook = nbformat.read(NOTEBOOKS[number], 4)
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    (folder / "source").mkdir(exist_ok=True)
    nbformat.write(notebook, source := folder / "source" / NOTEBOOKS[number].name)
    outputs = [
        each for cell in nbformat.read(execute(source, folder, parameters), 4).cells for each in cell.get("outputs", [])
    ]
    assert not [output.text for output in outputs if output.get("name") == "stderr" and "Warning" in output.text]
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_the_demo_runs_notebooks_01_to_05_each_on_the_last_ones_output(tmp_path, handout):
    demo(folder := tmp_path / "my demo", SMALL)
    assert sorted(path.name[:2] for path in folder.glob("*.ipynb")) == ["01", "02", "03", "04", "05"]
    assert {path.name[:2] for path in (folder / "figures").glob("*.png")} == set(SMALL)
    assert watchstep.load(folder / "run").config == TINY
    assert OnnxPolicy(folder / "export").meta["env_steps"] == TINY.steps


@pytest.mark.slow
def test_with_default_paths_the_notebooks_chain_and_tell_a_weak_run_the_truth(tmp_path):
    small = SMALL | {"03": {"settings": SMALL["03"]["settings"] | {"fpm.refit_every": 100}}}
    said = {number: printed(tmp_path, number, **parameters) for number, parameters in small.items()}
    assert "Using outputs/footholds.npz, which notebook 01 saved" in said["02"]
    assert results("02", tmp_path / "outputs").frames.item() < 20 * 200
    assert all("Using outputs/run, which notebook 03 saved" in said[number] for number in ("04", "05"))
    assert "not been fitted" in said["04"] and "inside the patch" not in said["04"]
    assert OnnxPolicy(tmp_path / "outputs/export").meta["env_steps"] == TINY.steps
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".ipynb"} == {"outputs", "source"}

    (tmp_path / "outputs/footholds.npz").write_text("damaged")
    with pytest.raises(InputError, match=r"footholds\.npz"):
        printed(tmp_path, "02")


@pytest.mark.slow
def test_parallel_runs_keep_their_outputs_apart_and_become_one_table(tmp_path):
    def run(seed):
        source = Path(shutil.copy(NOTEBOOKS["01"], tmp_path / f"seed_{seed}.ipynb"))
        execute(source, tmp_path, SMALL["01"] | {"seed": seed})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [1, 2]))
    table = results(1, tmp_path / "outputs")
    assert sorted(table.seed) == [1, 2] and table.out.nunique() == 2
    assert len(list(tmp_path.glob("outputs/figures/*/01_gait.png"))) == 2


@pytest.mark.slow
class TestThePrompts:
    """Each "Try changing" that needs no long training."""

    def test_01(self, tmp_path):
        on_stones = (
            "frame, robot, foot = data.touchdowns().nonzero().T\n"
            "print(float((data.feet_pos[frame, robot, foot, 2] > -0.05).float().mean()))"
        )
        assert float(printed(tmp_path, "01", on_stones, robots=40, terrains=["stones"]).split()[-1]) > 0.95
        printed(tmp_path, "01", robots=60, horizon=3)
        printed(tmp_path, "01", robots=60, seconds=2)
        stones, far, short = (row for _, row in results(1, tmp_path / "outputs").iterrows())
        assert short.masked > 2 * stones.masked and far["off_map.3"] > far["off_map.2"]

    def test_02(self, tmp_path):
        printed(tmp_path, "01", robots=100)
        for change in ({}, {"by_episode": False}, {"huber_delta": 1.0}, {"horizon": 4}):
            printed(tmp_path, "02", **change)
        plain, by_frame, squared, far = (row for _, row in results(2, tmp_path / "outputs").iterrows())
        assert by_frame["error_cm.1"] < plain["error_cm.1"] < plain.raibert_cm
        assert squared.median_cm / plain.median_cm > max(squared["error_cm.1"] / plain["error_cm.1"], 1)
        assert far.filter(like="error_cm").sort_index().is_monotonic_increasing

    def test_04(self, tmp_path):
        (prompt,) = prompts("04")
        said = printed(tmp_path, "04", f"print(({prompt}).loc[[0.1, 0.3, 0.5, 0.7]].tolist())", robots=90)
        by_wait = json.loads(said.splitlines()[-1])
        assert "uses the pretrained run" in said and by_wait == sorted(by_wait)
        printed(tmp_path, "04", robots=90, difficulty=1)
        plain, hard = results(4, tmp_path / "outputs")["error_cm.1"]
        assert hard > plain

    def test_05(self, tmp_path):
        then = "".join(f"{line}\nprint(attempt.fell)\n" for line in prompts("05"))
        said = printed(tmp_path, "05", then + "print(episode.fell)", trials=1)
        assert said.split()[-3:] == ["True", "True", "False"]

    def test_07(self, tmp_path):
        printed(tmp_path, "07", episodes=1)
        row = results(7, tmp_path / "outputs").iloc[0]
        assert row["apart_cm.minus 10"] < row["apart_cm.0"] - 1


def prompts(number):
    """The code that the last cell of a notebook asks its reader to type."""
    return re.findall(r"`((?:attempt =|errors\.).*?)`", nbformat.read(NOTEBOOKS[number], 4).cells[-1].source)


@pytest.mark.slow
def test_notebooks_01_and_02_take_a_robots_own_log(tmp_path, exported):
    episode = walk(exported, watchstep.make_tile("flat", size=12), (0.5, 0, 0.3), seconds=10)
    position, quat, joints = np.split(episode.qpos, [3, 7], axis=1)
    command = np.tile([0.5, 0, 0.3], (len(position), 1))
    np.savez(
        tmp_path / "walk.npz", time=episode.time, base_pos=position, base_quat=quat, joint_pos=joints, command=command
    )
    execute(NOTEBOOKS["01"], tmp_path, {"log": "walk.npz"})
    assert watchstep.FootholdData.load(tmp_path / "outputs/footholds.npz").inputs.shape == (500, 1, 70)
    assert "Step 1, on held-out" in execute(NOTEBOOKS["02"], tmp_path, {"data": "walk.npz"}).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("given", ["nothing", "an unevaluated run"])
def test_notebook_06(handout, tiny_run, given):
    source, folder = handout / NOTEBOOKS["06"].name, handout / "run here"
    executed = execute(source, folder, {} if given == "nothing" else {"runs": str(tiny_run.folder)})
    assert list(folder.glob("outputs/figures/**/06_error_across_horizons.png"))
    text = executed.read_text(encoding="utf-8")
    assert ("hm_seed1" in text) == (given == "nothing") and "Warning" not in text and "0 seeds" not in text


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"stpes": 10}, "Unknown parameter 'stpes'. Did you mean 'steps'"), ({"seed": -1}, "seed must be between")],
)
def test_a_bad_parameter_stops_the_notebook_before_any_work(tmp_path, parameters, cause):
    with pytest.raises(InputError, match=cause):
        execute(NOTEBOOKS["03"], tmp_path, parameters)
    assert [path.suffix for path in tmp_path.iterdir()] == [".ipynb"]


@pytest.mark.parametrize("number", list(NOTEBOOKS))
def test_committed_notebooks_are_executed_small_and_check_every_parameter(number):
    cells = [cell for cell in nbformat.read(NOTEBOOKS[number], 4).cells if cell.cell_type == "code"]
    assert cells[0].metadata.tags == ["parameters"]
    assert f'NotebookRun("{number}", globals())' in cells[1].source
    assert {line.split(" = ")[0] for line in cells[0].source.splitlines()[1:]} <= set(TYPES)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.get("name") == "stderr"]
    assert NOTEBOOKS[number].stat().st_size < 2e6


def test_handing_out_the_notebooks_never_overwrites_a_students_work(tmp_path, capsys):
    assert main(["notebooks", str(tmp_path)]) == main(["notebooks", str(tmp_path)]) == 0
    assert (len(list(tmp_path.glob("*.ipynb"))), len(list(tmp_path.glob("*/*.ipynb")))) == (7, 5)
    (tmp_path / NOTEBOOKS["02"].name).write_text("my notes")
    assert main(["notebooks", str(tmp_path)]) == 2 and "was changed" in capsys.readouterr().err
    assert (tmp_path / NOTEBOOKS["02"].name).read_text() == "my notes"
