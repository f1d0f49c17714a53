import gc
import os
import random
import signal
import threading
import warnings
import weakref

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import calm_env
from scipy.spatial.transform import Rotation

from watchstep import Config, FootholdModel, PatchSampler, fit_fpm, make_tile
from watchstep.config import FpmConfig
from watchstep.evaluation.footholds import prediction_errors, raibert_baseline
from watchstep.learning.encoders import Attention
from watchstep.perception import encoding
from watchstep.perception.footing import SEARCH, Footing
from watchstep.perception.observer import Observer
from watchstep.perception.raibert import raibert_footholds
from watchstep.perception.sensors import standing_sensors
from watchstep.perception.views import METHODS
from watchstep.robot import G1
from watchstep.terrain import shapes
from watchstep.terrain.tile import Tile, box
from watchstep.terrain.tile_set import TileSet

PAPER = Config.from_preset("paper")


def test_patches_match_plain_indexing():
    rng = np.random.default_rng(0)
    maps, footholds = rng.normal(size=(40, 33, 21)).astype("f4"), rng.uniform(-1.1, 1.1, (40, 4, 2)).astype("f4")
    patches = PatchSampler((7, 5))(torch.tensor(maps), torch.tensor(footholds))
    for robot, foot in np.ndindex(40, 4):
        x, y = footholds[robot, foot]
        rows, columns = round((x + 0.8) / 0.05) + np.arange(-3, 4), round((y + 0.5) / 0.05) + np.arange(-2, 3)
        np.testing.assert_array_equal(
            patches.heights[robot, foot], maps[robot][np.ix_(rows.clip(0, 32), columns.clip(0, 20))].ravel()
        )
        outside = (rows != rows.clip(0, 32))[:, None] | (columns != columns.clip(0, 20))
        np.testing.assert_array_equal(patches.off_map[robot, foot], outside.ravel())


def test_ground_gap_wall_unknown_and_off_the_map_stay_distinct_and_finite():
    grounds = [-0.75, -0.75 - 0.3, -3.0, 2.0, np.nan, np.inf, -np.inf]
    maps = torch.tensor(grounds)[:, None, None].expand(-1, 33, 21)
    patches = PatchSampler()(maps, torch.tensor([[[0.2, 0.1], [5.0, 0.0]]]).expand(len(maps), -1, -1))
    lab, paper = encoding.from_foot(patches, torch.full((len(maps),), -0.75)), encoding.from_base(patches)
    assert lab.isfinite().all() and paper.isfinite().all()
    level, step_down, gap, wall, unknown = lab[:5, 0, :, 0].tolist()
    assert (level, step_down, wall) == ([0, 0], [pytest.approx(-0.75), 0], [1.25, 0])
    assert len({tuple(cell) for cell in (level, step_down, gap, wall, unknown, lab[0, 1, :, 0].tolist())}) == 6
    assert paper[:5, 0, 0, 0].tolist() == pytest.approx([0.25, 0.55, 1, -1, 1.25])


def test_a_tile_set_tells_a_void_from_the_tiles_edge():
    tiles = TileSet([Tile(4.0, box(0, 0, 1, 1, 0.2, -1))])
    heights = tiles.height(torch.tensor([0]), torch.tensor([[0.0, 1.5, 2.1, -1e9]]), torch.zeros(1, 4))[0]
    np.testing.assert_allclose(heights, [0.2, -100, np.nan, np.nan])


def test_the_papers_observation_sizes():
    sizes = {name: Observer(PAPER.override({"perception": name})).size for name in ("fpm", "hm", "wild", "blind")}
    assert sizes == {"fpm": 201, "hm": 99 + 693, "wild": 99 + 4 + 2 * 52, "blind": 99}
    assert Observer(PAPER).view.fpm.mean.shape == (70,)


def test_levelling_matches_scipy():
    rotations = Rotation.from_euler("ZYX", np.random.default_rng(0).uniform(-0.9, 0.9, (30, 3)) * [3, 1, 1])
    feet_b, sensors = torch.randn(30, 2, 3), standing_sensors(Config(), 30)
    sensors.feet_pos_b, sensors.gravity_b = feet_b, torch.tensor(rotations.inv().apply([0, 0, -1])).float()
    level = Rotation.from_euler("ZYX", rotations.as_euler("ZYX") * [0, 1, 1])
    expected = np.stack([level.apply(feet_b[:, foot].numpy()) for foot in range(2)], axis=1)
    np.testing.assert_allclose(sensors.level(feet_b), expected[..., :2], atol=1e-5)
    np.testing.assert_allclose(sensors.lower_foot_height(), expected[..., 2].min(1), atol=1e-5)


@pytest.mark.parametrize("name", ["fpm", "hm", "wild", "naive", "blind"])
@pytest.mark.parametrize("preset", ["lab", "paper"])
def test_a_mirrored_world_gives_the_mirrored_observation(preset, name):
    tile = shapes.boxes(10, np.random.default_rng(0), 0.2)
    flipped = Tile(10, tile.boxes * [1, -1, 1, 1, 1, 1, 1])
    with calm_env([tile, flipped], robots=2, config=Config.from_preset(preset), perception=name) as env:
        task, draw = env.task, torch.Generator().manual_seed(0)
        state = task.standing(torch.tensor([[1.713, 0.404], [1.713, -0.404]]), torch.zeros(2))
        order, sign = G1.mirror[0], torch.tensor(G1.mirror[1]).float()
        state.base_quat[:] = torch.nn.functional.normalize(torch.tensor([[1, 0.1, 0.05, 0.3], [1, -0.1, 0.05, -0.3]]))
        state.lin_vel_w[:] = torch.tensor([[0.5, 0.2, 0.1], [0.5, -0.2, 0.1]])
        state.ang_vel_b[:] = torch.tensor([[0.3, 0.2, 0.4], [-0.3, 0.2, -0.4]])
        for values in (state.joint_pos, state.joint_vel, task.action):
            values[0] += 0.1 * torch.randn(values.shape[1], generator=draw)
            values[1] = values[0, order[: values.shape[1]]] * sign[: values.shape[1]]
        env.physics.place(torch.ones_like(env.task.nobody), state)
        task.commands.hold(torch.tensor([[0.6, 0.3, 0.2], [0.6, -0.3, -0.2]]))
        task.tick[:] = torch.tensor([7, 27]) * (preset == "lab")
        seen = env.observe()
        for group, mirror in (("policy", task.observer.mirror), ("critic", lambda: task.critic.mirror(task.observer))):
            expected = seen[group][0] if preset == "lab" else mirror()(seen[group])[0]
            torch.testing.assert_close(seen[group][1], expected, atol=1e-3, rtol=0)
            assert seen[group][0].std() > 0.05


def test_raibert_by_hand():
    # At phase 0.2 of a 0.8 s clock the left foot lands in 0.2 s and the right in 0.6 s; a stance lasts 0.48 s.
    footholds = raibert_footholds(torch.tensor([[1.0, 0]]), torch.tensor([[0.5, 0, 0]]), torch.tensor([0.2]), 0.8)
    np.testing.assert_allclose(footholds[0], [[0.2 + 0.24 + 0.015, 0.1], [0.6 + 0.24 + 0.015, -0.1]], atol=1e-6)


def test_attention_equals_torchs_multi_head_attention():
    encoder = Attention(Observer(Config(perception="ame2")))
    seen = {}
    for name in ("fuse", "query"):
        getattr(encoder, name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    attended = encoder(torch.randn(3, encoder.rest + 2 * 693))[:, -96:]
    q, k, v = (
        t.view(3, -1, 32, 3).transpose(1, 2)
        for t in (seen["query"], encoder.key(seen["fuse"]), encoder.value(seen["fuse"]))
    )
    torch.testing.assert_close(
        attended, torch.nn.functional.scaled_dot_product_attention(q, k, v).flatten(1), atol=1e-5, rtol=0
    )


def test_there_are_twelve_methods():
    assert " ".join(METHODS) == "fpm fpm1 fpm3 fpm-cnn fpm1-cnn hm hm-cnn wild naive ame2 glad blind"


def test_the_model_has_table_ones_settings():
    model = FootholdModel()
    assert isinstance(model, pl.LightningModule)
    assert sum(p.numel() for p in model.parameters()) == 71 * 128 + 129 * 128 + 129 * 4 + 2 * 2 * 128
    assert model.configure_optimizers().defaults["lr"] == 5e-3
    assert (model.config.batch_size, model.config.epochs) == (1024, 25)
    assert FootholdModel(40, horizon=5, feet=4)(torch.zeros(3, 40)).shape == (3, 8, 2)


def test_the_model_works_with_a_plain_trainer(tmp_path):
    inputs = torch.randn(256, 5)
    tensors = torch.utils.data.TensorDataset(inputs, 0.1 * inputs[:, :4].view(-1, 2, 2), torch.ones(256, 2).bool())
    loader, model = torch.utils.data.DataLoader(tensors, 64), FootholdModel(5)
    trainer = pl.Trainer(max_epochs=25, default_root_dir=tmp_path, logger=False, accelerator="cpu")
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model, loader, loader)
    assert trainer.callback_metrics["val_loss"] < 2e-4  # predicting zero scores 7e-4
    restored = FootholdModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(restored(inputs), model(inputs))


def test_the_loss_is_huber_over_observed_slots_only():
    footholds = torch.tensor([[[0.004, 0.1 + 0.03], [99.0, 99.0]]])
    loss = FootholdModel().fix().loss(torch.randn(1, 70), footholds, torch.tensor([[True, False]]))
    assert loss.item() == pytest.approx((0.004**2 / 2 + 0.01 * (0.03 - 0.005)) / 2, rel=1e-4)


def test_on_held_out_episodes_the_fpm_is_within_7_cm_and_beats_raibert(walking, pretrained):
    train, held_out = walking.samples().split()
    fitted, curves = fit_fpm(train, held_out, config=FpmConfig(epochs=12))
    assert curves[curves.split == "held out"].loss.iloc[-1] < 0.85 * curves.loss.iloc[1]

    def step_one(predicted):
        errors = prediction_errors(walking, held_out, predicted)
        return errors[errors.step == 1].error_cm.mean()

    raibert = step_one(raibert_baseline(walking, held_out, 0.8))
    assert raibert < 20  # a fair opponent: the fixed footholds are much further off
    for model in (fitted, pretrained.fpm):
        assert step_one(model(held_out.inputs)) < min(7, raibert)


def test_a_fit_leaves_the_process_as_it_was(walking):
    def process():
        return (
            torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
            torch.is_grad_enabled(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), dict(os.environ),
            signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), threading.active_count(),
        )  # fmt: skip

    samples, quick = walking.samples().select(torch.arange(2000)), FpmConfig(epochs=1)
    with torch.no_grad():
        before = process()
        models = [fit_fpm(samples, config=quick, seed=seed)[0] for seed in (0, 0, 1)]
        assert process() == before
    assert torch.equal(models[0].head.weight, models[1].head.weight)
    assert not torch.equal(models[0].head.weight, models[2].head.weight)


def test_under_slurm_a_fit_passes_over_another_jobs_checkpoint(walking, tmp_path, monkeypatch):
    samples, quick = walking.samples().select(torch.arange(2000)), FpmConfig(epochs=1)
    alone = fit_fpm(samples, config=quick)[0]
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes(b"somebody else's")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert torch.equal(fit_fpm(samples, config=quick)[0].head.weight, alone.head.weight)


def test_the_samples_of_earlier_fits_do_not_pile_up(walking):
    samples = walking.samples()
    inputs = weakref.ref(samples.inputs)
    gc.disable()
    try:
        fit_fpm(samples, samples, config=FpmConfig(epochs=1))
        del samples
        fit_fpm(walking.samples(), config=FpmConfig(epochs=1))
        assert inputs() is None
    finally:
        gc.enable()


def test_patches_hold_the_stairs_ahead_of_a_turned_robot():
    with calm_env([make_tile("stairs_up", 0.0)], perception="hm") as env:
        state = env.task.standing(torch.tensor([[0.0, 0.62]]), torch.tensor([np.pi / 2]))
        env.physics.place(torch.ones_like(env.task.nobody), state)
        env.observe()
        heights = env.task.observation.patches.heights.view(33, 21) + state.base_pos_w[0, 2]
    assert heights[:24].abs().max() < 1e-6  # up to 0.35 m ahead: the platform, which ends 0.38 m ahead
    np.testing.assert_allclose(heights[24:28], 0.1, atol=1e-6)


def footing_of(ground, predicted=(0.4, 0.1), command=(0.5, 0)):
    """The nine values, in metres, for a foot 0.75 m under the base on ground given as a function of x and y."""
    centres = torch.tensor([[predicted]])
    patches = PatchSampler(SEARCH, (49, 33))(lambda x, y: ground(x, y) - 0.75, centres)
    footing = Footing(0.05)(patches.heights, centres - patches.centres, torch.tensor([-0.75]), torch.tensor([command]))
    return (footing[0] / torch.tensor([8, 8, 8, 8, 5, 5, 0.5, 0.5, 0.5])).tolist()


def test_the_footing_by_hand():
    def gap(depth):  # from 0.38 to 0.58 m ahead
        return lambda x, y: torch.where((x > 0.38) & (x < 0.58), depth, 0.0)

    assert footing_of(lambda x, y: 0 * x + 0.125) == pytest.approx([0, 0, 0, 0, 0.125, 0.125, 0, 0, 0], abs=1e-3)
    # The sole's 5 cells weigh 3, 5, 5, 5, 3: at the prediction, 13 of 21 are over the gap.
    assert footing_of(gap(-2.0)) == pytest.approx([-0.15, 0, 0.3, 0, 0, 0, 0, 0, 6 * 13 / 21], abs=1e-3)
    assert footing_of(gap(torch.nan))[::8] == pytest.approx([-0.15, 2 * 13 / 21], abs=1e-3)
    assert footing_of(gap(-2.0), command=(-0.5, 0))[:4] == pytest.approx([-0.15, 0, -0.15, 0], abs=1e-3)
    beside_a_kerb = footing_of(lambda x, y: (y > 0.13) * 0.2)
    assert beside_a_kerb[:2] == pytest.approx([0, -0.05]) and beside_a_kerb[8] > 1.5
