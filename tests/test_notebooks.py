import json

import nbformat
import numpy as np
import pytest
from helpers import TINY

import watchstep
from watchstep import InputError
from watchstep.cli import main
from watchstep.notebook import demo, execute, sources
from watchstep.sim.mujoco.playback import OnnxPolicy, walk

NOTEBOOKS = {source.name[:2]: source for source in sources()}


def test_the_demo_runs_notebooks_01_to_05_each_on_the_last_ones_output(tmp_path, handout):
    folder = tmp_path / "my demo"
    small = {
        "01": {"robots": 20, "seconds": 4},
        "02": {"epochs": 2, "horizon": 3},
        "03": {"settings": json.loads(json.dumps(TINY.flat()))},
        "04": {"robots": 30, "seconds": 3, "longest_horizon": 2},
        "05": {"seconds": 1, "trials": 1},
    }
    demo(folder, small)
    assert sorted(path.name[:2] for path in folder.glob("*.ipynb")) == ["01", "02", "03", "04", "05"]
    assert {path.name[:2] for path in (folder / "figures").glob("*.png")} == set(small)
    assert watchstep.load(folder / "run").config == TINY
    assert OnnxPolicy(folder / "export").meta["env_steps"] == TINY.steps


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


@pytest.mark.parametrize("given", ["nothing", "an unevaluated run"])
def test_notebook_06(handout, tiny_run, given):
    source, folder = handout / NOTEBOOKS["06"].name, handout / "run here"
    executed = execute(source, folder, {} if given == "nothing" else {"runs": str(tiny_run.folder)})
    assert (folder / "figures/06_error_across_horizons.png").exists()
    assert ("hm_seed1" in executed.read_text(encoding="utf-8")) == (given == "nothing")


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
    assert all(f" {line.split(' = ')[0]}=" in cells[1].source for line in cells[0].source.splitlines())
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.get("name") == "stderr"]
    assert NOTEBOOKS[number].stat().st_size < 2e6


def test_handing_out_the_notebooks_never_overwrites_a_students_work(tmp_path, capsys):
    assert main(["notebooks", str(tmp_path)]) == main(["notebooks", str(tmp_path)]) == 0
    assert (len(list(tmp_path.glob("*.ipynb"))), len(list(tmp_path.glob("*/*.ipynb")))) == (6, 5)
    (tmp_path / NOTEBOOKS["02"].name).write_text("my notes")
    assert main(["notebooks", str(tmp_path)]) == 2 and "was changed" in capsys.readouterr().err
    assert (tmp_path / NOTEBOOKS["02"].name).read_text() == "my notes"
