import dataclasses
import io

import numpy as np
import pytest
import torch

from watchstep import FootholdData, InputError
from watchstep.perception.labels import MAX_WAIT, find_touchdowns, label_touchdowns


def contacts(*feet, resets=()):
    """One robot from a picture of each foot: # on the ground, . in the air."""
    contact = torch.tensor([[mark == "#" for mark in foot] for foot in feet]).T[:, None]
    first = torch.zeros(len(contact), 1, dtype=torch.bool)
    first[list(resets)] = True
    return contact, first


def slots(labels, frame):
    return [(int(f), int(s)) if seen else None for f, s, seen in zip(*(part[frame, 0] for part in labels), strict=True)]


#        0         1         2         3
#        0123456789012345678901234567890123456789
LEFT = "##.....#########.....#########.....#####"
RIGHT = "#########.....#########.....############"


def test_a_swinging_foot_gets_its_coming_touchdown_and_a_standing_foot_the_one_after_lift_off():
    labels = label_touchdowns(*contacts(LEFT, RIGHT), horizon=2)
    assert slots(labels, 3) == [(7, 1), (14, 2)]
    assert slots(labels, 7) == [(21, 2), (14, 1)]
    assert slots(labels, 30) == [(35, 1), None]
    assert slots(labels, 36) == [None, None]


def test_odd_horizons_spend_their_spare_slot_on_the_latest_touchdown():
    assert slots(label_touchdowns(*contacts(LEFT, RIGHT), horizon=1), 10) == [(7, 0), (14, 1)]
    assert slots(label_touchdowns(*contacts(LEFT, RIGHT), horizon=1), 3) == [None, None]
    assert slots(label_touchdowns(*contacts(LEFT, RIGHT), horizon=3), 10) == [(7, 0), (14, 1), (21, 2), (28, 3)]


def test_labels_never_reach_across_a_reset():
    labels = label_touchdowns(*contacts(LEFT, RIGHT, resets=[12]), horizon=2)
    assert slots(labels, 3) == [(7, 1), None]
    assert slots(labels, 8) == [None, None]
    assert slots(labels, 12) == [None, None]  # the right foot lands at once: a step, or the drop after a reset?
    assert slots(labels, 15) == [(21, 1), (28, 2)]


@pytest.mark.parametrize(
    ("foot", "expected"),
    [
        ("####.##..####.###", []),  # chatter under load
        ("###......#.#..####", [9]),  # a bounce on landing
        ("###.....#.....####", [14]),  # a scuff in mid-swing
        ("..##########", []),  # the drop after a reset
        ("###......##", []),  # too short to tell
    ],
)
def test_chatter_is_not_a_touchdown(foot, expected):
    assert find_touchdowns(*contacts(foot)).nonzero()[:, 0].tolist() == expected


def test_a_step_taken_after_long_standing_is_no_label():
    labels = label_touchdowns(*contacts("#" * 100 + "......####", "#" * 110), horizon=2)
    assert slots(labels, 106 - MAX_WAIT - 1) == [None, None]
    assert slots(labels, 106 - MAX_WAIT) == [(106, 1), None]


@pytest.mark.parametrize(("feet", "horizon"), [(2, 2), (2, 4), (4, 4), (3, 6)])
def test_random_gaits_against_a_plain_loop(feet, horizon):
    rng, length = np.random.default_rng(feet + horizon), 120
    for _ in range(10):
        pictures = [
            "".join("#" * rng.integers(3, 12) + "." * rng.integers(4, 10) for _ in range(20))[:length]
            for _ in range(feet)
        ]
        labels = label_touchdowns(*contacts(*pictures), horizon)
        landings = [[t for t in range(1, length) if foot[t - 1 : t + 3] == ".###"] for foot in pictures]
        for frame in range(length):
            ahead = [[t for t in landings[s % feet] if t > frame][s // feet :][:1] for s in range(horizon)]
            order = sorted((times[0], s) for s, times in enumerate(ahead) if times)
            expected = [(times[0], order.index((times[0], s)) + 1) if times else None for s, times in enumerate(ahead)]
            assert slots(labels, frame) == expected


def standing_recording(phase):
    """A base fixed at (1, 2) and facing +y, whose feet always land at (0.9, 2.3) and (1.2, 2.5)."""
    contact, first = contacts(LEFT, RIGHT)

    def held(*values):
        return torch.tensor(values).float().expand(40, 1, *np.shape(values))

    return FootholdData(
        inputs=torch.arange(40.0).view(40, 1, 1), base_pos=held(1, 2, 0.8), heading=held(0, 1), velocity=held(0, 0),
        command=held(0, 0, 0), feet_pos=held([0.9, 2.3, 0], [1.2, 2.5, 0]), contact=contact,
        phase=torch.full((40, 1), phase), first=first, terrain=("=flat",),
    )  # fmt: skip


def test_footholds_are_in_the_heading_frame_and_the_true_left_and_right():
    plain, second_half = standing_recording(0.2).samples(), standing_recording(0.7).samples()
    np.testing.assert_allclose(plain.footholds[3], [[0.3, 0.1], [0.5, -0.2]], atol=1e-6)
    assert torch.equal(second_half.footholds, plain.footholds)
    assert plain.step[3].tolist() == second_half.step[3].tolist() == [1, 2]


def test_held_out_episodes_share_no_frame_with_the_rest(walking):
    samples = walking.samples()
    kept, held_out = samples.split(0.25)
    assert not set(kept.episode.tolist()) & set(held_out.episode.tolist())
    assert len(kept.inputs) + len(held_out.inputs) == len(samples.inputs)
    assert len(held_out.inputs) / len(samples.inputs) == pytest.approx(0.25, abs=0.07)


def test_a_data_set_round_trips_and_bad_ones_name_their_cause(tmp_path):
    data = standing_recording(0.2)
    path = data.save(tmp_path / "steps.npz")
    for field in dataclasses.fields(data):
        np.testing.assert_array_equal(getattr(FootholdData.load(path), field.name), getattr(data, field.name))

    def changed(**arrays):
        content = io.BytesIO()
        np.savez(content, **{**np.load(path), **arrays})
        return content.getvalue()

    cases = {
        "truncated": path.read_bytes()[:500],
        "newer than this release": changed(format_version=99),
        "not a foothold data set": changed(inputs=np.array([print])),
        "not finite": changed(inputs=np.full((40, 1, 1), np.nan)),
    }
    for cause, content in cases.items():
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(InputError, match=cause):
            FootholdData.load(tmp_path / "bad.npz")
