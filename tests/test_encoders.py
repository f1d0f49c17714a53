import copy

import pytest
import torch
from helpers import TINY, assert_parity, assert_same_run
from torch.nn import functional as F

import watchstep
from watchstep import Config
from watchstep.learning.encoders import LaggedBatchNorm
from watchstep.learning.policy import Policy
from watchstep.process import torch_threads
from watchstep.sim.mujoco.playback import OnnxPolicy
from watchstep.training import start_runner


def encoder_and_batch(method, count, changes=None):
    torch.manual_seed(0)
    actor = Policy(Config(perception=method).override(changes or {})).actor
    return actor.encoder, torch.randn(count, actor.inputs).bfloat16().float()


def multi_head(encoder, query, cells):
    q, k, v = (
        each.unflatten(2, (encoder.HEADS, -1)).transpose(1, 2)
        for each in (query[:, None], encoder.key(cells), encoder.value(cells))
    )
    return F.scaled_dot_product_attention(q, k, v).flatten(1)


def split(encoder, observation):
    return observation[:, : encoder.rest], observation[:, encoder.rest :].reshape(-1, *encoder.image)


def plain_attention(encoder, observation):
    rest, images = split(encoder, observation)
    xyz = torch.cat([encoder.xy.expand(len(rest), -1, -1), images[:, 0].flatten(1)[..., None]], dim=2)
    cells = encoder.fuse(torch.cat([encoder.local(images).flatten(2).mT, encoder.position(xyz)], dim=2))
    summary, proprio = encoder.summary(cells).amax(1), encoder.proprio(rest)
    attended = multi_head(encoder, encoder.query(torch.cat([summary, proprio], dim=1)), cells)
    return torch.cat([rest, proprio, summary, attended], dim=1)


def plain_convolutions(encoder, observation):
    rest, images = split(encoder, observation)
    features = F.elu(encoder.layers[2](F.elu(encoder.layers[0](images))))
    return torch.cat([rest, features.reshape(len(rest), -1)], dim=1)


def results(encoder, output):
    """The output, and each weight's gradient for a loss that weighs every entry differently."""
    factors = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    names, parameters = zip(*encoder.named_parameters(), strict=True)
    gradients = torch.autograd.grad((output * factors).sum(), parameters)
    return {"output": output.detach(), **dict(zip(names, gradients, strict=True))}


def errors(got, want):
    return {name: float((got[name] - want[name]).norm() / want[name].norm()) for name in want}


@pytest.mark.parametrize(
    ("method", "plain", "count", "changes"),
    [
        ("ame2", plain_attention, 3, {}),
        ("ame2", plain_attention, 115, {}),
        ("ame2", plain_attention, 9, {"observation.encoding": "base"}),
        ("hm-cnn", plain_convolutions, 40, {}),
        ("fpm-cnn", plain_convolutions, 40, {}),
    ],
)
def test_outputs_and_gradients_equal_a_plain_versions(method, plain, count, changes):
    encoder, batch = encoder_and_batch(method, count, changes)
    found = errors(results(encoder, encoder(batch)), results(encoder, plain(encoder, batch)))
    assert max(found.values()) < 1e-4, found


def test_attention_on_a_batch_too_large_to_keep(monkeypatch):
    encoder, batch = encoder_and_batch("ame2", 20)
    monkeypatch.setattr("watchstep.learning.attention_cpu.MOST_KEPT", 9)
    found = errors(results(encoder, encoder(batch)), results(encoder, plain_attention(encoder, batch)))
    assert max(found.values()) < 1e-4, found


def test_attention_in_the_chunks_of_a_gpu(monkeypatch):
    encoder, batch = encoder_and_batch("ame2", 20)
    monkeypatch.setattr(encoder, "CHUNK", 9)
    monkeypatch.setattr(encoder, "FEW", 99)
    found = errors(results(encoder, encoder(batch)), results(encoder, plain_attention(encoder, batch)))
    assert max(found.values()) < 1e-4, found


def test_attentions_memory_is_reused_but_never_shared():
    encoder, batch = encoder_and_batch("ame2", 30)
    results(encoder, encoder(batch))
    halves = batch[:18], batch[18:]
    for half, output in zip(halves, [encoder(half) for half in halves], strict=True):
        assert max(errors(results(encoder, output), results(encoder, plain_attention(encoder, half))).values()) < 1e-4


def test_attention_in_bfloat16_errs_about_as_much_as_the_plain_version():
    encoder, batch = encoder_and_batch("ame2", 24)
    exact = results(encoder, plain_attention(encoder, batch))
    with torch.autocast("cpu", torch.bfloat16):
        outputs = encoder(batch), plain_attention(encoder, batch)
    fast, plain = (errors(results(encoder, output), exact) for output in outputs)
    assert all(fast[name] < 2 * plain[name] + 0.005 for name in exact), (fast, plain)


def test_attention_is_the_same_on_two_threads_and_leaves_their_number_alone():
    encoder, batch = encoder_and_batch("ame2", 100)
    with torch_threads(1):
        alone = results(encoder, encoder(batch))
    with torch_threads(2):
        assert max(errors(results(encoder, encoder(batch)), alone).values()) < 1e-5
        assert torch.get_num_threads() == 2


def test_glad_follows_its_description():
    encoder, batch = encoder_and_batch("glad", 5, {"observation.encoding": "base"})
    rest, heights = split(encoder.eval(), batch)
    xy = encoder.xy.T.reshape(2, 33, 21).expand(5, -1, -1, -1)
    tokens = encoder.tokens(torch.cat([xy, heights], dim=1)).flatten(2).mT
    assert tokens.shape == (5, 187, 64)
    scores = encoder.scores(tokens)
    context = (scores[..., :1].softmax(1) * tokens).sum(1)
    kept = tokens[torch.arange(5)[:, None], scores[..., 1].argsort(descending=True)[:, :32]]
    attended = multi_head(encoder, encoder.query(torch.cat([context, encoder.proprio(rest)], dim=1)), kept)
    torch.testing.assert_close(encoder(batch), torch.cat([rest, context, attended], dim=1))


def test_glad_explores_tokens_in_training_only_and_learns_their_worth():
    encoder, batch = encoder_and_batch("glad", 300)
    calm = copy.deepcopy(encoder).eval()
    assert not torch.allclose(encoder(batch), calm(batch), atol=1e-4)
    assert results(encoder, encoder(batch))["scores.weight"][1].norm() > 0
    noise = encoder._noise(batch[:, : encoder.rest])
    assert len(noise.unique(dim=0)) > 200
    assert [noise.mean(), noise.std()] == pytest.approx([0.577, 1.283], abs=0.03)  # Euler's constant, and pi / sqrt 6


def test_batch_statistics_take_effect_with_the_next_rollout():
    torch.manual_seed(0)
    norm, images = LaggedBatchNorm(2), 3 + 2 * torch.randn(32, 2, 7, 7)
    for _ in range(100):
        torch.testing.assert_close(norm(images), images, atol=1e-3, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(norm.eval()(images), images, atol=1e-3, rtol=0)
        torch.testing.assert_close(norm.train()(images), torch.nn.BatchNorm2d(2)(images), atol=5e-3, rtol=0)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_glads_update_starts_from_the_rollouts_own_actions(bfloat16):
    config = TINY.override({"perception": "glad", "ppo": {"rollout_steps": 4, "bfloat16": bfloat16}})
    with start_runner(config) as runner:
        runner.iterate()
        runner.collect()
        encoder, stored = runner.ppo.actor.encoder, runner.ppo.storage.observations["policy"]
        with torch.autocast("cpu", torch.bfloat16, enabled=runner.ppo.actor.bfloat16):
            with torch.no_grad():
                in_rollout = torch.cat([encoder(step.float()) for step in stored])
            order = torch.randperm(len(in_rollout))
            for minibatch in order.chunk(2):
                in_update = encoder(stored.flatten(0, 1)[minibatch]).float()
                assert (in_update - in_rollout[minibatch]).abs().mean() < 1e-4


def test_glad_trains_resumes_and_exports(tmp_path):
    config = TINY.override({"perception": "glad", "terrain.kinds": "boxes", "ppo.rollout_steps": 4})
    steps = 3 * config.steps_per_iteration
    run = watchstep.train(tmp_path / "whole", config, steps=steps, progress=False)
    early = watchstep.train(tmp_path / "parts", config, steps=1, progress=False)
    before, after = (each.policy.actor.encoder.state_dict() for each in (early, run))
    assert [name for name in after if after[name].equal(before[name]) and "num_batches" not in name] == []
    watchstep.train(tmp_path / "parts", resume=True, steps=steps, progress=False)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert_parity(run, OnnxPolicy(watchstep.export(run, tmp_path / "export")), seconds=1)
