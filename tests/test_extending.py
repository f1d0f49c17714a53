"""Users' own terms, models, views and terrains: the recipes in the docs, and all that must be refused."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
from helpers import TINY, assert_parity, assert_same_run, calm_env, place, stand

import watchstep
from watchstep import Config, FootholdModel, InputError, make_tile, registry
from watchstep.cli import main
from watchstep.deploy import OnnxPolicy
from watchstep.perception.observer import Observer
from watchstep.perception.views import METHODS, View
from watchstep.task.rewards import TERMS

DOCS = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?^```python\n(.*?)^```", DOCS, re.DOTALL | re.MULTILINE))
SMALL = 'steps=1, **{"ppo.robots": 8, "ppo.minibatches": 1, "terrain.variants": 1, "threads": 1}'
ITERATION = TINY.steps_per_iteration
IDEAS = """
import torch, watchstep
from watchstep.perception.views import METHODS, Footholds

METHODS["MyView"] = Footholds

@watchstep.reward_term
def alive(env):
    return torch.ones(env.num_envs)

class Marked(watchstep.FootholdModel):
    def training_step(self, batch, batch_idx):
        open("marked", "w").close()
        return super().training_step(batch, batch_idx)
"""


@pytest.fixture(autouse=True)
def own_parts_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Observer(TINY), watchstep.train
    before = {each.kind: (dict(each.data), dict(each.modules)) for each in registry.REGISTRIES.values()}
    yield
    for kind, each in registry.REGISTRIES.items():
        each.data, each.modules = before[kind]
    sys.modules.pop("ideas", None)


def train(folder="run", config=TINY, **options):
    return watchstep.train(folder, config, progress=False, **options)


@pytest.mark.parametrize("title", RECIPES)
@pytest.mark.slow
def test_a_recipe_of_the_docs(title, monkeypatch):
    assert len(RECIPES) == 8 and len(RECIPES[title].splitlines()) <= 25
    monkeypatch.setattr("watchstep.evaluation.suites.LOCOMOTION_S", 0.2)
    monkeypatch.setattr("watchstep.terrain.benchmarks.LOCOMOTION_SIZE", 6.0)
    code = RECIPES[title].replace("steps=100_000", SMALL).replace("steps=200_000", "steps=200")
    code = code.replace("robots=50", "robots=10").replace("max_epochs=20", "max_epochs=2")
    exec(code.replace('suite_names=["locomotion"]', "suite_names=[]"), {"__name__": "__main__"})
    assert list(Path("outputs").iterdir())


@pytest.mark.slow
def test_a_module_from_the_command_line_in_new_processes_and_in_a_sweep():
    def watchstep_command(line):
        return subprocess.run([sys.executable, "-P", "-m", "watchstep", *line.split()], capture_output=True, text=True)

    Path("ideas.py").write_text(IDEAS)
    Path("tiny.yaml").write_text(TINY.to_yaml())
    own = "--import ideas --config tiny.yaml --rewards.alive 0.25 --fpm.class_name ideas:Marked"
    assert watchstep_command(f"sweep --out . {own} --methods myview --seeds 0 --suites").returncode == 0
    assert Path("marked").exists()
    refused = watchstep_command("export MyView_seed0 --out export")
    assert refused.returncode == 2 and "'MyView', from the module ideas. Add --import ideas" in refused.stderr
    assert main(f"train --out MyView_seed0 --resume --import ideas.py --steps {9 * ITERATION}".split()) == 0
    assert main(["export", "MyView_seed0", "--import", "ideas", "--out", "export"]) == 0
    run = watchstep.load("MyView_seed0")
    assert run.metrics["reward/alive"].tolist() == [0.25] * 9 and type(run.fpm).__name__ == "Marked"


def test_defining_a_term_changes_no_other_run_and_ours_cannot_be_replaced_by_name(tiny_run):
    watchstep.reward_term(lambda env: env.command[:, 0] * torch.nan)
    assert_same_run(train().folder, tiny_run.folder)

    def slip(env): ...

    with pytest.raises(InputError, match="set its weight to 0"):
        watchstep.reward_term(slip)
    with pytest.raises(InputError, match=r"Unknown setting 'rewards\.alive'.*--import"):
        Config().override({"rewards.alive": 1})


def test_a_run_never_resumes_without_its_term_or_with_a_replaced_one():
    ours = TERMS["slip"], TERMS.modules["slip"]
    train("plain", steps=1)
    TERMS["slip"] = lambda env: torch.ones(env.num_envs)
    assert train("replaced", steps=1).metrics["reward/slip"][0] == pytest.approx(-0.3)
    with pytest.raises(InputError, match="test_extending:slip has replaced"):
        train("plain", resume=True)
    TERMS.data["slip"], TERMS.modules["slip"] = ours
    with pytest.raises(InputError, match="reward term 'slip', from the module test_extending"):
        train("replaced", resume=True)


@pytest.mark.slow
def test_a_history_is_the_last_steps_in_the_mirror_and_resumes_and_exports(tmp_path):
    @watchstep.observation_term(scale=2, history=3)
    def sideways(sensors):
        return sensors.command[:, 1]

    config = TINY.override({"observation": dict.fromkeys(["actor", "critic", "fpm"], ("sideways", "default"))})
    with calm_env([make_tile("flat")], 2, config) as env:
        place(env, stand(env))
        for vy in (0.2, 0.3, 0.4):
            env.advance(torch.zeros(2, 13))
            env.task.tick[1] = 25
            env.task.commands.hold(torch.tensor([[0, vy, 0]] * 2))
            env.observe()
            observed = env.observe()
        for group in ("policy", "critic"):
            np.testing.assert_allclose(observed[group][:, :3], [[0.4, 0.6, 0.8], [-0.4, -0.6, -0.8]], atol=1e-6)
        np.testing.assert_allclose(env.task.observation.fpm_inputs[:, :3], [[0.4, 0.6, 0.8]] * 2, atol=1e-6)
        env.restart()
        assert not env.get_observations()["policy"][:, :2].any()
    run = train("whole", config, steps=5 * ITERATION)
    train("parts", config, steps=3 * ITERATION)
    assert_same_run(run.folder, train("parts", None, resume=True, steps=5 * ITERATION).folder)
    policy = OnnxPolicy(watchstep.export(run, "export"))
    assert policy.shapes["state"] == [1, 16 + 2 + 2]
    assert_parity(run, policy, seconds=1)


def test_the_mirror_of_a_term_is_worked_out():
    @watchstep.observation_term
    def mixed(sensors):
        y = sensors.command.new_tensor([0.2, -0.2]).expand(sensors.num_envs, 2)
        return torch.cat(
            [sensors.joint_pos[:, [1, 7]], sensors.gravity_b[:, :2], sensors.heights(0 * y, y).nan_to_num()], 1
        )

    layout = Observer(Config().override({"observation.actor": "mixed"})).terms.layout
    assert (layout.order, layout.sign) == ([1, 0, 2, 3, 5, 4], [-1, -1, 1, -1, 1, 1])


def test_two_terms_read_the_same_noise():
    with calm_env([make_tile("flat")], 8, noise=Config().noise) as env:
        sensors, x = env.task.noise(env.task.env), torch.linspace(-1, 1, 41).expand(8, -1)
        heights = sensors.heights(x, 0 * x)
        torch.testing.assert_close(sensors.heights(x[:, 5:9], 0 * x[:, 5:9]), heights[:, 5:9], equal_nan=True)
    assert 0.003 < heights[1].nanmedian().sub(heights[1]).abs().nanmean() < 0.008


CALLS = []
BAD_INPUTS = {
    "a robot's sensors do not have": lambda sensors: sensors.foot_contact,
    "keeps state": lambda sensors: CALLS.append(1) or sensors.command * len(CALLS),
    "random numbers": lambda sensors: torch.rand(sensors.num_envs, 1),
    "depend on the other envs": lambda sensors: sensors.command - sensors.command.mean(0),
    "not finite": lambda sensors: sensors.heights(sensors.command[:, :1], sensors.command[:, 1:2]),
    "left and right": lambda sensors: sensors.joint_pos[:, 3],
    "changes `command` in place": lambda sensors: sensors.command.mul_(2),
    "not a ndarray": lambda sensors: sensors.command.numpy(),
    "trainable weights": lambda sensors: torch.nn.Linear(3, 1)(sensors.command),
    "cannot be exported": lambda sensors: torch.from_numpy(scipy.special.erf(sensors.command.numpy())),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_an_actors_term_that_cannot_reach_the_robot_is_refused_before_training(cause):
    watchstep.observation_term(BAD_INPUTS[cause])
    with pytest.raises(InputError, match=cause):
        train(observation={"actor": ["default", "<lambda>"]})
    assert not list(Path().glob("run/*.pt"))


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        (lambda env: env.foot_contact, r"one value for each env, \[32\]"),
        (lambda env: env.feet, "does not have.*feet_pos_w"),
    ],
)
def test_a_reward_of_the_wrong_shape_or_name_is_refused(term, cause):
    watchstep.reward_term(term)
    with pytest.raises(InputError, match=cause):
        train(rewards={"<lambda>": 1})


class Weighted(View):
    frozen = True

    def __init__(self, config, inputs):
        super().__init__(config, inputs)
        self.layer = torch.nn.Linear(inputs, 4).requires_grad_(not self.frozen)

    def centres(self, body):
        return self.layer(body.state).view(-1, 2, 2)


class Smoothed(View):
    last = 0

    def centres(self, body):
        self.last = (self.last + body.feet_h()) / 2
        return self.last


def test_a_views_frozen_weights_are_stored_and_state_or_trainable_weights_are_refused():
    METHODS.update(Weighted=Weighted, smoothed=Smoothed, loose=type("Loose", (Weighted,), {"frozen": False}))
    run = train(perception="weighted", steps=1)
    torch.manual_seed(1)
    assert run.config.perception == "Weighted"
    assert torch.equal(watchstep.load("run").policy.observer.view.layer.weight, run.policy.observer.view.layer.weight)
    for name, cause in (("smoothed", "keeps state"), ("loose", r"nothing would train its weight `layer\.weight`")):
        with pytest.raises(InputError, match=cause):
            train(name, perception=name)
    run.policy.observer.view = Smoothed(run.config, 0)
    with pytest.raises(InputError, match="differ from torch's"):
        watchstep.export(run, "export")
    assert not Path("export").exists()


def test_a_subclass_is_what_is_fitted_stored_and_resumed():
    class Ahead(FootholdModel):
        """Its loss draws every prediction to 0.5 m ahead, through a layer of its own."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.body = torch.nn.Sequential(self.body, torch.nn.Linear(128, 128), torch.nn.Tanh())

        def loss_of(self, predicted, footholds, observed):
            return (predicted[..., 0] - 0.5).square().mean()

    config = TINY.override({"steps": 5 * ITERATION, "fpm": {"class_name": Ahead, "epochs": 12, "batch_size": 256}})
    with pytest.raises(InputError, match="'hm' has no foothold model"):
        train("whole", config, perception="hm")
    run = train("whole", config)
    assert run.fpm(run.fpm.mean[None])[0, :, 0].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    train("parts", config, steps=4 * ITERATION)
    assert_same_run(run.folder, train("parts", config, resume=True).folder)


def test_init_starts_from_the_networks_levels_and_settings_of_a_run(pretrained):
    small = {"ppo.robots": 32, "terrain.variants": 1, "threads": 1}
    run = train("run", None, init="pretrained", steps=1, **small)
    assert run.config == pretrained.config.override(small | {"init": "pretrained", "steps": 1})
    assert run.env_steps == 32 * 16 and run.terrain_level == pytest.approx(pretrained.terrain_level, abs=0.3)
    torch.testing.assert_close(run.policy.state_dict(), pretrained.policy.state_dict(), atol=0.01, rtol=0)
    assert not torch.equal(run.policy.actor.mlp[0].weight, pretrained.policy.actor.mlp[0].weight)
    with pytest.raises(InputError, match=r"another shape, since these settings differ: ppo\.hidden"):
        train("wider", None, init="run", ppo={"hidden": [64]})
    assert not Path("wider").exists()


@pytest.mark.slow
def test_init_fits_a_model_of_another_kind_at_once_and_resumes_exactly():
    class Soft(FootholdModel):
        def forward(self, inputs):
            return super().forward(inputs).tanh()

    settings = {"init": "pretrained", "ppo.robots": 32, "terrain.kinds": "flat", "threads": 1, "steps": 7 * 32 * 16}
    settings |= {"fpm": {"class_name": Soft, "samples": 1400, "epochs": 2}}
    run = train("whole", None, **settings)
    assert run.metrics.refit.dropna().to_dict() == {5: 1}  # 1400 / 32 + 50 frames are 6 rollouts
    train("parts", None, stop_at=1000, **settings)
    assert_same_run(run.folder, train("parts", None, resume=True).folder)


def test_a_fitted_model_stays_frozen_and_is_fed_the_inputs_that_it_names():
    paper = Config.from_preset("paper").override({"terrain.kinds": "flat", "ppo.robots": 4, "threads": 1, "steps": 1})
    layout = train("paper", paper).policy.observer.fpm_terms.layout
    model = FootholdModel(70, config=Config().override({"fpm.hidden": 16}).fpm)
    with pytest.raises(InputError, match="names its inputs"):
        train(fpm=model.save("unnamed.ckpt"))
    model.name_inputs(layout)
    train(fpm=model.save("model.ckpt"), steps=1)
    Path("model.ckpt").unlink()
    run = train(resume=True, fpm="model.ckpt")
    torch.testing.assert_close(run.fpm.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert run.metrics.refit.isna().all()
    with calm_env([make_tile("flat")], config=run.config) as env:
        place(env, stand(env))
        knee = env.task.observation.fpm_inputs[0, layout.columns("joint_pos_paper")][3]
    assert knee.item() == pytest.approx(0.55 - 0.40)  # this run's default pose, from that of the model's
