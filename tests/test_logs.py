import mujoco
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation

from watchstep import FootholdData, InputError, make_tile
from watchstep.config import RobotConfig
from watchstep.perception import log_columns
from watchstep.robot import G1
from watchstep.robot.mjcf import build_model
from watchstep.sim.mujoco.playback import walk

COLUMNS = log_columns.names_by_group(G1)


@pytest.fixture(scope="module")
def episode(exported):
    return walk(exported, make_tile("flat", size=16), (0.6, 0, 0.3), seconds=8)


@pytest.fixture(scope="module")
def table(episode):
    """The least that a log must hold."""
    names = [*COLUMNS["time"], *COLUMNS["base_pos"], *COLUMNS["base_quat"], *COLUMNS["joint_pos"], *COLUMNS["command"]]
    rows = np.column_stack([episode.time, episode.qpos, np.tile([0.6, 0, 0.3], (len(episode.time), 1))])
    return pd.DataFrame(rows, columns=names).round(5)


def load(folder, text):
    (folder / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return FootholdData.load(folder / "log.csv")


def test_a_log_gives_the_feet_the_velocity_and_the_steps(tmp_path, table, episode):
    data, model = load(tmp_path, table.to_csv(index=False)), build_model(G1, RobotConfig(body="full")).compile()
    assert data.inputs.shape == (400, 1, 70) and data.first.nonzero()[:, 0].tolist() == [0, 100, 200, 300]
    posed = mujoco.MjData(model)
    posed.qpos[:] = episode.qpos[333]
    mujoco.mj_kinematics(model, posed)
    foot = posed.body("right_ankle_roll_link")
    np.testing.assert_allclose(data.feet_pos[333, 0, 1], foot.xpos + foot.xmat.reshape(3, 3) @ G1.soles[0], atol=1e-4)
    assert abs(data.inputs[:, 0, [0, 1, 5]].numpy() * [1, 1, 5] - episode.velocity).mean() < 0.04
    landed, height = data.touchdowns()[:, 0], data.feet_pos[:, 0, :, 2]
    swings = ((height[:-1] > 0.03) & (height[1:] <= 0.03)).sum()  # the policy sets its own pace
    assert swings >= 17 and swings - 1 <= landed.sum() <= swings and height[landed].abs().max() < 0.015
    assert data.tile(0) is None and len(data.samples().split()[1].inputs) > 50


SAVED = {
    "semicolons and decimal commas": lambda t: t.to_csv(index=False, sep=";", decimal=","),
    "tabs, CRLF and a BOM": lambda t: t.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-8-sig"),
    "another column order": lambda t: t.iloc[:, ::-1].to_csv(index=False),
    "an index": lambda t: t.to_csv(),
    "a title and empty rows": lambda t: "Walk 3, lab floor\n\n" + t.to_csv(index=False).replace("\n", "\n,,,\n\n", 5),
    "a line of units": lambda t: t.to_csv(index=False).replace("\n", "\n" + "s," * 39 + "rad\n", 1),
    "capitals and units": lambda t: t.rename(columns=lambda c: c.upper().replace("_", " ") + "[m]").to_csv(index=False),
    "a column of notes": lambda t: t.assign(note="left foot, slipped").to_csv(index=False),
    "a repeated header": lambda t: t[:200].to_csv(index=False) + t[200:].to_csv(index=False),
    "repeated rows": lambda t: t.loc[t.index.repeat(1 + (t.index % 7 == 0))].to_csv(index=False),
    "a cut last line": lambda t: t.to_csv(index=False) + "8.0,1.2,0.",
    "the other sign of the quaternion": lambda t: t.assign(
        **{name: t[name] * (1 - t.index % 2 * 2) for name in COLUMNS["base_quat"]}
    ).to_csv(index=False),
    "every row twice": lambda t: t.loc[t.index.repeat(2)].to_csv(index=False),
    "slower commands": lambda t: t.assign(**{name: t[name][::10] for name in COLUMNS["command"]}).to_csv(index=False),
    "a header as a comment": lambda t: "# " + t.to_csv(index=False, sep=" "),
    "a second clock": lambda t: t.assign(time_ns=7).to_csv(index=False),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_log_as_people_save_it_reads_like_the_clean_one(tmp_path, table, how):
    clean, saved = load(tmp_path, table.to_csv(index=False)), load(tmp_path, SAVED[how](table))
    assert saved.inputs.equal(clean.inputs) and saved.contact.equal(clean.contact)


def test_npz_by_column_and_by_group_read_like_the_csv(tmp_path, table):
    clean = load(tmp_path, table.to_csv(index=False))
    groups = {group: table[names].to_numpy().squeeze() for group, names in COLUMNS.items() if names[0] in table}
    for arrays in (groups, dict(table.items())):
        np.savez(tmp_path / "log.npz", **arrays)
        assert FootholdData.load(tmp_path / "log.npz").inputs.equal(clean.inputs)


def test_gaps_start_new_episodes_and_other_rates_are_resampled(tmp_path, table):
    gappy = table.drop(range(150, 170))
    gappy.loc[[40, 41], "base_x"] = np.nan  # a short one is bridged
    assert load(tmp_path, gappy.to_csv(index=False)).first.nonzero()[:, 0].tolist() == [0, 100, 150, 250, 350]
    fast = table.set_axis(table.index * 4).reindex(range(1597)).interpolate().assign(time=lambda t: t.time + 1.7e9)
    clean, resampled = (load(tmp_path, each.to_csv(index=False)) for each in (table, fast))
    torch.testing.assert_close(resampled.feet_pos, clean.feet_pos, atol=1e-4, rtol=0)


def test_contacts_may_be_words_or_forces_and_the_arms_may_be_missing(tmp_path, table):
    down = np.arange(400) % 40 < 25
    legs = table.drop(columns=COLUMNS["joint_pos"][12:])
    for values in (np.where(down, "TRUE", "FALSE"), np.where(down, 300, 2)):
        data = load(tmp_path, legs.assign(left_contact=values, right_contact=values).to_csv(index=False))
        assert data.contact[:, 0, 1].tolist() == down.tolist() and data.inputs.shape[2] == 36


def scaled(table, group, factor, heading="{}"):
    names = COLUMNS.get(group, [group])
    table = table.assign(**{name: table[name] * factor for name in names})
    return table.rename(columns={name: heading.format(name) for name in names})


def moved(table, yaw=0.0, shift=(0, 0, 0), start=0):
    """The walk in a frame that turns about the robot, and shifts, at row `start`."""
    table, turn = table.copy(), Rotation.from_euler("z", yaw)
    position, quat = (table.loc[start:, COLUMNS[group]].to_numpy(copy=True) for group in ("base_pos", "base_quat"))
    table.loc[start:, COLUMNS["base_pos"]] = turn.apply(position - position[0]) + position[0] + shift
    quat = (turn * Rotation.from_quat(quat, scalar_first=True)).as_quat(scalar_first=True)
    table.loc[start:, COLUMNS["base_quat"]] = quat
    return table


@pytest.fixture(scope="module")
def full(table, tmp_path_factory):
    """With the velocities too."""
    inputs = load(tmp_path_factory.mktemp("log"), table.to_csv(index=False)).inputs[:, 0].double().numpy()
    velocities = np.hstack([inputs[:, :3], 5 * inputs[:, 3:6], 20 * inputs[:, 41:]])
    names = [*COLUMNS["base_lin_vel"], *COLUMNS["base_ang_vel"], *COLUMNS["joint_vel"]]
    return table.join(pd.DataFrame(velocities, columns=names))


def assert_same(data, clean):
    torch.testing.assert_close(data.inputs, clean.inputs, atol=1e-4, rtol=0)
    torch.testing.assert_close(data.feet_pos, clean.feet_pos, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("group", "factor", "heading"),
    [
        ("time", 1e3, "{} (ms)"),
        ("time", 1e6, "{} [\N{MICRO SIGN}s]"),
        ("time", 1e9, "{}_ns"),
        ("time", 1e3, "{} in milliseconds"),
        ("base_pos", 1e3, "{} [mm]"),
        ("base_pos", 100, "{}_cm"),
        ("base_pos", 1 / 0.0254, "{} (inches)"),
        ("joint_pos", 180 / np.pi, "{} (°)"),
        ("joint_pos", 180 / np.pi, "{}_DEG"),
        ("joint_vel", 30 / np.pi, "{} [rpm]"),
        ("base_ang_vel", 180 / np.pi, "{} [deg/s]"),
        ("base_ang_vel", 180 / np.pi, "{}_deg_per_sec"),
        ("base_ang_vel", 1, "{} [rad s^-1]"),
        ("base_lin_vel", 3.6, "{} (km/h)"),
        ("base_lin_vel", 1e3, "{}_mm_s"),
        ("command_vx", 3.6, "{}_kmh"),
        ("command_yaw_rate", 180 / np.pi, "{} °/s"),
    ],
)
def test_a_stated_unit_is_converted(tmp_path, full, group, factor, heading):
    clean = load(tmp_path, full.to_csv(index=False))
    assert_same(load(tmp_path, scaled(full, group, factor, heading).to_csv(index=False)), clean)


def test_units_in_a_line_of_their_own_and_in_an_npz(tmp_path, table):
    clean, millimetres = load(tmp_path, table.to_csv(index=False)), scaled(table, "base_pos", 1000)
    assert_same(
        load(tmp_path, millimetres.to_csv(index=False).replace("\n", "\ns,mm,[mm],mm" + ",-" * 36 + "\n", 1)), clean
    )
    others = dict(table.drop(columns=COLUMNS["base_pos"]).items())
    np.savez(tmp_path / "log.npz", base_pos_mm=millimetres[COLUMNS["base_pos"]], **others)
    assert_same(FootholdData.load(tmp_path / "log.npz"), clean)


@pytest.mark.parametrize(
    ("group", "factor", "heading", "cause"),
    [
        ("base_pos", 1000, "{}", "must be in metres"),
        ("base_pos", 100, "{}", "must be in metres"),
        ("base_pos", 3.28, "{}", "must be in metres"),
        ("base_z", 1000, "{}", "must be in metres"),
        ("base_lin_vel", 3.6, "{}", "velocities of base_lin_vel"),
        ("base_lin_vel", 0, "{}", "velocities of base_lin_vel"),
        ("base_ang_vel", 57.3, "{}", "velocities of base_ang_vel"),
        ("joint_vel", 57.3, "{}", "velocities of joint_vel"),
        ("command", 1000, "{}", "a command reaches"),
        ("left_knee_pos", -1, "{}", "left_knee_joint is past its limits"),
        ("base_x", 1, "{} [furlong]", "cannot convert base_x from the unit 'furlong'"),
        ("base_x", 1, "{} [deg]", "cannot convert base_x"),
        ("base_x", 1, "{}_mm [cm]", "cannot convert base_x"),
    ],
)
def test_an_unstated_or_unknown_unit_is_refused(tmp_path, full, group, factor, heading, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, scaled(full, group, factor, heading).to_csv(index=False))


@pytest.mark.parametrize("yaw", [0, -1.2, 1.6, 3.1])
def test_xyzw_quaternions_are_told_from_wxyz_at_any_heading(tmp_path, table, yaw):
    turned = moved(table, yaw)
    clean = load(tmp_path, turned.to_csv(index=False))
    np.testing.assert_allclose(clean.heading[0, 0], [np.cos(yaw), np.sin(yaw)], atol=0.05)
    turned[COLUMNS["base_quat"]] = np.roll(turned[COLUMNS["base_quat"]], -1, axis=1)
    assert_same(load(tmp_path, turned.to_csv(index=False)), clean)
    np.savez(tmp_path / "log.npz", **{group: turned[names] for group, names in COLUMNS.items() if names[0] in table})
    assert_same(FootholdData.load(tmp_path / "log.npz"), clean)


@pytest.mark.parametrize("jump", [{"shift": (2, 0, 0)}, {"shift": (0, 0.15, 0)}, {"shift": (0, 0, -0.3)}, {"yaw": 0.3}])
def test_a_jump_of_the_pose_starts_an_episode(tmp_path, table, jump):
    data = load(tmp_path, moved(table, start=170, **jump).to_csv(index=False))
    assert data.first.nonzero()[:, 0].tolist() == [0, 100, 170, 200, 300]
    assert data.samples().footholds.norm(dim=-1).max() < 0.7 and data.velocity.abs().max() < 1.2


@pytest.mark.parametrize("yaw", [0, np.pi])
def test_a_robot_that_stands_is_possible(tmp_path, table, yaw):
    standing = table.iloc[[0] * 200].reset_index(drop=True).assign(time=table.time)
    data = load(tmp_path, moved(standing, yaw).to_csv(index=False))
    assert not data.touchdowns().any() and data.heading[0, 0, 0] == pytest.approx(np.cos(yaw), abs=0.01)


def test_slow_or_noisy_odometry_is_no_jump(tmp_path, table):
    pose = COLUMNS["base_pos"] + COLUMNS["base_quat"]
    held = table[pose][::10].reindex(table.index).ffill()
    noisy = table[pose] + np.random.default_rng(0).normal(0, 0.01, (400, 7))
    for odometry in (held, noisy):
        assert load(tmp_path, table.assign(**odometry).to_csv(index=False)).first.sum() == 4


BAD = {
    "neither foot ever stands still": lambda t: t.assign(base_x=0, base_y=0),
    "base leans": lambda t: t.assign(base_qw=0.7071, base_qx=0.7071, base_qy=0, base_qz=0),
    "base_pos has empty cells in 90%": lambda t: t.assign(base_x=t.base_x[::10]),
    "no values for base_qw": lambda t: t.drop(columns="base_qw"),
    "no values for base_vy, base_vz": lambda t: t.assign(base_vx=0),
    "in seconds": lambda t: t.assign(time=t.time * 1000),
    "time must rise": lambda t: t[::-1],
    "in radians": lambda t: t.assign(left_knee_pos=np.degrees(t.left_knee_pos)),
    "line 5, column 2: 'oops'": lambda t: t.assign(base_x=t.base_x.astype(object).mask(t.index == 3, "oops")),
    "two columns named time": lambda t: t.assign(Time=0),
    "no header line": lambda t: t.set_axis(range(40), axis=1),
    "0 s of unbroken walking": lambda t: t[:20],
    "no complete rows of walking": lambda t: t.assign(mode=1),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_log_names_its_cause(tmp_path, table, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, BAD[cause](table).to_csv(index=False))


def test_a_huge_log_is_refused_at_once(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(log_columns.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="256 MB limit"):
        FootholdData.load(tmp_path / "log.csv")
