import copy

import numpy as np
import pandas as pd
import pytest

import watchstep
from watchstep import Config, InputError
from watchstep.evaluation import scoring, suites
from watchstep.evaluation.trials import Trials, run_trials, trial_config
from watchstep.task.curriculum import TileAssignment
from watchstep.terrain import shapes
from watchstep.terrain.catalog import TERRAINS, Terrain
from watchstep.terrain.tile import Tile, box

TIME = np.arange(501)[:, None] * 0.02


def scripted(pace, fell_at=np.nan, command=(0.6, -0.3), drift=0.0, terrain="flat", group="train"):
    """One episode at `pace` times the commanded velocity in the base frame, which slides on after any fall."""
    angle = np.arctan2(command[1], command[0]) + drift
    xy = [1.0, -0.5] + pace * np.hypot(*command) * TIME * [np.cos(angle), np.sin(angle)]
    rows = scoring.score_locomotion(xy[:, None], np.array([command]), np.array([fell_at]), 10.0)
    return rows.assign(terrain=terrain, group=group)


@pytest.mark.parametrize(
    ("motion", "success"),
    [
        ({"pace": 1}, 1),
        ({"pace": 0.5}, 0.5),
        ({"pace": 0}, 0),
        ({"pace": 1, "fell_at": 2.0}, 0.2),
        ({"pace": 1, "fell_at": 5.0}, 0.5),
        ({"pace": 1.4}, 1),
        ({"pace": -1}, 0),
        ({"pace": 1, "drift": np.pi / 3}, 0.5),
    ],
)
def test_scripted_motions(motion, success):
    row = scripted(**motion).iloc[0]
    assert (row.success, row.fell) == (pytest.approx(success, abs=1e-9), "fell_at" in motion)


def test_the_authors_protocol_drops_the_fall_at_2_s_and_ours_counts_it():
    episodes = [
        scripted(1),
        scripted(0.5),
        scripted(0),
        scripted(1, 2.0),
        scripted(1, 5.0),
        scripted(0, command=(0.05, 0)),
    ]
    summary = scoring.summarise_locomotion(pd.concat(episodes, ignore_index=True))
    assert summary == {"train": 50, "falls_train": 25, "all_falls": {"train": 44, "falls_train": 40}}


def test_a_terrain_where_all_fall_early_scores_nothing_rather_than_vanishing():
    episodes = [scripted(1), scripted(1), scripted(1), scripted(1, 2.0, terrain="stones")]
    summary = scoring.summarise_locomotion(pd.concat(episodes, ignore_index=True))
    assert (summary["train"], summary["stones"], summary["falls_train"], summary["all_falls"]["train"]) == (
        50,
        0,
        50,
        60,
    )


def test_corridor_scores():
    xy = np.stack([TIME * [0.6, 0.3, 0, 0.5], 0 * TIME * np.ones(4)], axis=-1)
    rows = scoring.score_corridor(xy, np.full((4, 3), 0.6), np.array([np.nan, np.nan, np.nan, 4.0]))
    assert rows.success.tolist() == pytest.approx([1, 0.75, 0, 0.5])
    summary = scoring.summarise_corridor(rows.assign(terrain=list("abcd"), group=["sparse"] * 2 + ["stepped"] * 2))
    assert (summary["all"], summary["sparse"], summary["reached"]["all"], summary["fell"]["stepped"]) == (
        56.25,
        87.5,
        25,
        50,
    )


@pytest.mark.parametrize("preset", ["lab", "paper"])
def test_every_policy_is_tested_on_the_full_robot_at_5_ms_without_noise(preset):
    config = trial_config(Config.from_preset(preset))
    assert (config.robot.body, config.robot.substeps, config.episode.max_tilt) == ("full", 4, 0.7)
    assert not any(vars(config.noise).values())
    assert config.randomisation.push_speed == config.randomisation.assist == config.randomisation.link_mass == 0


def test_locomotion_suite(pretrained):
    scores = watchstep.evaluate(pretrained, "locomotion", 2, threads=1)
    keys = {"train", "ood", "stones", "gaps", "pallets", "falls_train", "falls_ood"}
    assert set(scores) == keys | {"all_falls"} and set(scores["all_falls"]) == keys
    rows = scores.episodes
    assert len(rows) == 26 and not rows.duplicated(["terrain", "episode"]).any()
    assert rows[rows.terrain == "flat"].success.min() > 0.75


def test_corridor_suite(pretrained):
    scores = watchstep.evaluate(pretrained, "corridor", 1, threads=1)
    assert len(scores.episodes[["terrain", "wall"]].drop_duplicates()) == 39
    assert scores["continuous"] > 80
    assert scores["all"] == pytest.approx(
        (3 * scores["sparse"] + 4 * scores["stepped"] + 6 * scores["continuous"]) / 13, abs=0.02
    )


def test_footholds_suite(pretrained):
    scores = watchstep.evaluate(pretrained, "footholds", 1, threads=1)
    assert len(scores.episodes) == 13 * 2
    assert 0.5 < scores["error_cm"][0] < 7 and scores["error_cm"][0] < scores["error_cm"][1]


def test_a_trial_has_its_own_robot_no_course_holding_and_may_have_a_blank_map(pretrained):
    def path(tile, run=pretrained, **options):
        trials = Trials(TileAssignment.of({"tile": [tile]}, 1), np.array([[0, 0, np.pi / 2]]), [[0.6, 0, 0]], 0.4)
        return run_trials(run, trials._replace(**options), threads=1)

    level, ledge = shapes.flat(6), Tile(6, box(0, -1.3, 6, 3.4, 0, -1))  # it ends 0.4 m ahead
    walked = path(level)
    assert walked.xy[-1, 0, 1] > 0.03 and walked.xy_b[-1, 0, 0] == pytest.approx(walked.xy[-1, 0, 1], abs=0.02)
    holding = copy.deepcopy(pretrained)
    holding.policy.hold_course = 50
    np.testing.assert_array_equal(path(level, holding).xy, walked.xy)
    np.testing.assert_allclose(path(ledge, blank=True).xy, path(level, blank=True).xy, atol=1e-5)
    for other in (path(ledge), path(level, variation={"mass_scale": np.full((1, 30), 1.2)})):
        assert abs(other.xy - walked.xy).max() > 1e-3


def test_more_episodes_only_add_rows(pretrained, monkeypatch):
    monkeypatch.setattr(suites, "LOCOMOTION_S", 0.4)
    flat = watchstep.HeightMap(np.zeros((2, 2)), 1.0)
    few, many = (watchstep.evaluate(pretrained, episodes=n, terrain=flat, threads=1).episodes for n in (3, 403))
    pd.testing.assert_frame_equal(few, many[:3], atol=1e-3)
    assert many.episode.tolist() == list(range(403)) and many.vx.is_unique


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"suite": "coridor"}, "Did you mean 'corridor'"), ({"episodes": 0}, "episodes must be between"),
     ({"episodes": 1e9}, "episodes must be between"), ({"run": "nowhere"}, "no run at nowhere")],
)  # fmt: skip
def test_bad_requests(options, cause):
    with pytest.raises(InputError, match=cause):
        watchstep.evaluate(**options)


def test_collecting_too_much_is_refused():
    with pytest.raises(InputError, match="the limit is 4,000,000"):
        watchstep.collect_footholds(robots=16000, seconds=3600)


def test_a_named_terrain_is_scored_at_the_difficulty_asked_for(pretrained, monkeypatch):
    def pen(extent, difficulty, rng):  # walls 3 m from the middle, 1 m high at the hardest and buried at the easiest
        walls = shapes.ring(3, 3.5, top=difficulty - 0.01, bottom=-1)
        return Tile(extent, np.concatenate([shapes.slab(extent), walls]))

    monkeypatch.setitem(TERRAINS, "pen", Terrain(pen))
    free, penned = (watchstep.evaluate(pretrained, episodes=6, terrain="pen", difficulty=d, threads=1) for d in (0, 1))
    assert free["pen"] > 85 and free.episodes.distance.max() > 7 > penned.episodes.distance.max()
