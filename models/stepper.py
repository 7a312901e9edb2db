"""One training step, and the state that steps change."""

import math
import time
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from capsule_models.data import Images
from capsule_models.errors import ModelsError
from capsule_models.task import Batch, Phase, Task

_ORDER, _BATCH, _DROPOUT = range(3)  # the independent random streams


class Diverged(ModelsError):
    """A loss, a gradient or a weight is not finite."""


class _Objective(nn.Module):
    """A phase's whole loss as one forward call, which is what DDP must see."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.module, self.loss = phase.module, phase.loss

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        return self.loss(batch, step)


class Stepper:
    """Trains a task, one call a step.

    All that is random in a step comes from the seed and the step's number. So a checkpoint needs
    no generator state, and any number of processes see the same batches.
    """

    def __init__(self, task: Task, images: Images) -> None:
        self.task, self.images = task, images
        self.config, self.world = task.config, task.world
        if self.config.batch_size < self.world.size:
            raise ModelsError(f"batch_size must be at least the {self.world.size} processes")
        self.steps_per_epoch = math.ceil(len(images) / self.config.batch_size)
        self.phases = task.phases()
        self.objectives: list[nn.Module] = [_Objective(phase) for phase in self.phases.values()]
        if self.world.size > 1:
            self.objectives = [DistributedDataParallel(each) for each in self.objectives]
        self._epoch, self._order = -1, torch.empty(0)

    def __call__(self, step: int) -> dict[str, float]:
        """Take the step numbered `step`, from 0, and return its figures over all processes."""
        whole = self.task.draw(self.images[self.indices(step)], self._generator(_BATCH, step))
        batch = {name: self.world.share(rows) for name, rows in whole.items()}
        # Parts may be unequal, and DDP takes a plain mean of the processes' gradients.
        share = len(next(iter(batch.values()))) / self.config.batch_size
        torch.manual_seed(self._generator(_DROPOUT, step, self.world.rank).initial_seed())
        figures: dict[str, float] = {}
        for phase, objective in zip(self.phases.values(), self.objectives, strict=True):
            parameters = [p for p in phase.module.parameters() if p.requires_grad]
            phase.optimizer.zero_grad()
            with self.task.autocast():
                means = objective(batch, step)
            (next(iter(means.values())) * share * self.world.size).backward(inputs=parameters)
            norm = nn.utils.clip_grad_norm_(parameters, self.config.clip or math.inf)
            values = torch.stack([*(mean.detach().float() for mean in means.values()), norm])
            found = self.world.sum(values * share).tolist()
            for name, value in zip([*means, "gradient norm"], found, strict=True):
                if not math.isfinite(value):
                    raise Diverged(f"the {name} is not finite ({value}) at step {step + 1}")
            for group in phase.optimizer.param_groups:
                group["lr"] = self.config.learning_rate_at(step)
            phase.optimizer.step()
            figures.update(zip(means, found, strict=False))
        self.task.update_average(step)
        return figures

    def timed(self, step: int) -> float:
        """Take a step, and return how many seconds it took."""
        start = time.perf_counter()
        self(step)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)
        return time.perf_counter() - start

    def indices(self, step: int) -> Tensor:
        """A step's samples. An epoch's last batch is filled up from its first."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = self._generator(_ORDER, epoch)
            self._epoch, self._order = epoch, torch.randperm(len(self.images), generator=generator)
        size = self.config.batch_size
        return self._order[torch.arange(position * size, (position + 1) * size) % len(self.images)]

    def _generator(self, *keys: int) -> torch.Generator:
        seed = np.random.SeedSequence(self.config.seed, spawn_key=keys).generate_state(1)[0]
        return torch.Generator().manual_seed(int(seed))

    def state(self) -> dict[str, Tensor]:
        """Named `model/KEY`, `averaged/KEY` and `optimizer/PHASE/PARAMETER/SLOT`."""
        state = {f"model/{key}": x for key, x in self.task.model.state_dict().items()}
        state |= {f"averaged/{key}": x for key, x in self.task.averaged.state_dict().items()}
        for title, phase in self.phases.items():
            for name, parameter in phase.module.named_parameters():
                slots = phase.optimizer.state.get(parameter, {})
                state |= {f"optimizer/{title}/{name}/{slot}": x for slot, x in slots.items()}
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            group, _, name = key.rpartition("/")
            groups[group][name] = tensor
        self.task.model.load_state_dict(groups["model"])
        self.task.averaged.load_state_dict(groups["averaged"])
        for title, phase in self.phases.items():
            names = {parameter: name for name, parameter in phase.module.named_parameters()}
            listed = [p for group in phase.optimizer.param_groups for p in group["params"]]
            slots = {i: groups[f"optimizer/{title}/{names[p]}"] for i, p in enumerate(listed)}
            phase.optimizer.load_state_dict({**phase.optimizer.state_dict(), "state": slots})
