"""The actor and the critic as rsl-rl models."""

from __future__ import annotations

import copy
from typing import Any

import torch
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.learning.workers import Workers


def has_bfloat16(device: str) -> bool:
    """Whether `device` multiplies bfloat16 in hardware, about four times as fast as float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Network(MLPModel):
    """An MLP on one observation group, behind an optional encoder. Its last layer is always float32."""

    def __init__(self, group: str, inputs: int, outputs: int, config: Config, encoder: Any = None, **more: Any) -> None:
        example = TensorDict({group: torch.zeros(1, encoder.size if encoder else inputs)}, batch_size=[1])
        super().__init__(example, {group: [group]}, group, outputs, config.ppo.hidden, config.ppo.activation, **more)
        self.group, self.inputs, self.encoder, self.bfloat16 = group, inputs, encoder or nn.Identity(), False
        self.workers = Workers()
        self.hint_head: nn.Linear | None = None  # on the last hidden layer, for the auxiliary loss alone
        self.last_features: Tensor | None = None  # from a minibatch's forward pass, until that loss takes them

    def mean(self, observation: Tensor) -> Tensor:
        return self.mlp[-1](self.features(observation))

    def features(self, observation: Tensor) -> Tensor:
        """The last hidden layer."""
        *hidden, _ = self.mlp
        with torch.autocast(observation.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
            values = self.encoder(observation)
            for layer in hidden:
                values = layer(values)
        return values.float()

    def forward(
        self, obs: TensorDict, masks: Any = None, hidden_state: Any = None, stochastic_output: bool = False
    ) -> Tensor:
        mean = self.mlp[-1](features := self.features(obs[self.group]))
        if self.distribution is None or not stochastic_output:
            return mean
        self.distribution.update(mean)
        if torch.is_grad_enabled():  # PPO's update would discard the sample
            self.last_features = features
            return mean
        return mean.addcmul(self.distribution.std, torch.randn_like(mean))

    def get_kl_divergence(self, old_params: Any, new_params: Any) -> Tensor:
        """The mean over all workers' samples, so that each adapts the learning rate alike."""
        return self.workers.sum(super().get_kl_divergence(old_params, new_params).mean()[None]) / self.workers.count

    def as_onnx(self, verbose: bool = False) -> _Alone:
        return _Alone(self)

    def as_jit(self) -> nn.Module:
        alone = self.as_onnx().cpu().eval()
        return torch.jit.trace(alone, alone.get_dummy_inputs())

    def hidden_matrices(self) -> list[Tensor]:
        return [layer.weight for layer in list(self.mlp)[:-1] if isinstance(layer, nn.Linear)]


class _Alone(nn.Sequential):
    """A copy of a network, encoder included, as rsl-rl exports it: observations in, actions out."""

    input_names, output_names = ("obs",), ("actions",)

    def __init__(self, network: Network) -> None:
        super().__init__(*copy.deepcopy([network.encoder, network.mlp]))
        self.inputs = network.inputs

    def get_dummy_inputs(self) -> tuple[Tensor]:
        return (torch.zeros(1, self.inputs),)
