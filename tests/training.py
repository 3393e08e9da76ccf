"""Small models, a quiet Trainer, and the single-process reference that distributed runs are compared with."""

import copy
import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_diloco import DiLoCoStrategy
from tests.reference_rule import ReferenceRule


def make_trainer(strategy=None, **options):
    """A Trainer over the ranks of the current job. `strategy` may be a dict of DiLoCoStrategy's options."""
    nodes = options.get("num_nodes", 1)
    # Lightning removes the variable when a Trainer is torn down.
    size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else int(os.environ["WORLD_SIZE"])
    defaults = {
        "accelerator": "cpu",
        "devices": size // nodes,
        "logger": False,
        "enable_checkpointing": any(
            isinstance(c, L.pytorch.callbacks.Checkpoint) for c in options.get("callbacks", ())
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    strategy = DiLoCoStrategy(**strategy) if isinstance(strategy, dict) else strategy or "diloco"
    return L.Trainer(strategy=strategy, **defaults | options)


class OneWeight(L.LightningModule):
    """The worked case: a weight at 1.0, a gradient of 1 in replica 0 and of 3 in replica 1, SGD at 0.1."""

    def __init__(self, batches=100):
        super().__init__()
        self.weight, self.batches, self.scored = nn.Parameter(torch.ones(1)), batches, []

    def slope(self):
        return 1.0 + 2 * self.trainer.strategy.replica

    def training_step(self, batch, batch_idx):
        return self.weight.sum() * self.slope()

    def validation_step(self, batch, batch_idx):
        self.scored.append(self.weight.item())
        self.log("weight", self.weight.sum(), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return DataLoader(range(self.batches * self.trainer.strategy.data_shard[1]))

    def val_dataloader(self):
        return DataLoader(range(self.trainer.strategy.data_shard[1]))


class StepsByHand:
    """Put it before a module's class, to have that module's `training_step` optimized manually."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def skips(self, batch_idx):
        return False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        if not self.skips(batch_idx):
            self.optimizers().step()


WORKED = {"sync_every": 2, "momentum_warmup_steps": 0}


def dataset(size=96):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(size, 6, generator=generator)
    return TensorDataset(inputs, (inputs @ torch.randn(6, 3, generator=generator)).tanh())


class Regressor(L.LightningModule):
    """A perceptron whose tensors all have different sizes, under AdamW and a scheduler."""

    def __init__(self, seed=0, dropout=0.0, batchnorm=False, size=96, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        first = nn.Linear(6, 17, bias=not batchnorm)
        norm = nn.BatchNorm1d(17) if batchnorm else nn.Identity()
        self.net = nn.Sequential(first, norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(17, 11), nn.Tanh())
        self.head = nn.Linear(11, 3)

    def forward(self, inputs):
        return self.head(self.net(inputs))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(dataset(self.hparams.size), batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(dataset(24), batch_size=4)


def weights_of(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


def assert_identical(first, *others):
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def shard_batches(model, index, count):
    """The endless batches that Lightning's sampler gives one data shard."""
    loader = model.train_dataloader()
    sampler = DistributedSampler(loader.dataset, count, index)
    for epoch in range(10**6):
        sampler.set_epoch(epoch)
        yield from DataLoader(loader.dataset, loader.batch_size, sampler=sampler)


class Wire:
    """What arrives of tensors that are sent together. It remembers what it rounded away, and sends that next time."""

    def __init__(self, compression, shares):
        self.compression, self.shares, self.errors = compression, shares, {}

    def __call__(self, tensors):
        if self.compression is None or not tensors:
            return tensors
        if self.compression == "bf16":
            return {name: value.bfloat16().to(value.dtype) for name, value in tensors.items()}
        exact = torch.cat([value.flatten() + self.errors.get(name, 0) for name, value in tensors.items()])
        sizes = [value.numel() for value in tensors.values()]
        cuts = [len(exact) * share // self.shares for share in range(1, self.shares or 1)]
        shares = exact.tensor_split(cuts) if self.shares else exact.split(sizes)
        size = 256 if self.compression == "int8" else 128
        rounded = torch.cat([self.round(block) if block.any() else block for s in shares for block in s.split(size)])
        self.errors |= zip(tensors, (exact - rounded).split(sizes), strict=True)
        return {name: part.view_as(tensors[name]) for name, part in zip(tensors, rounded.split(sizes), strict=True)}

    def round(self, block):
        scale = block.abs().max() / {"int8": 127, "int4": 7}[self.compression]
        return (block / scale).round() * scale


def reference(
    model,
    steps,
    replicas=2,
    data_ranks=1,
    accumulate=1,
    clip=None,
    autocast=False,
    before_step=None,
    sync_every=30,
    outer_lr=None,
    outer_momentum=None,
    momentum_warmup_steps=None,
    merge=None,
    outer_optimizer=None,
    fragments=1,
    overlap_steps=0,
    compression=None,
    by_site=False,
    blocks_by_rank=False,
    blocks_by_tensor=False,
    rejoin=(0, ()),
    block_values=None,
):
    """DiLoCo in one process, written from its definition. `model` needs `loss(batch)`. Returns the final weights.

    The blocks of int8 and int4 are those of an unsharded model, cut over the data ranks or at the tensors' ends.
    `by_site` deals the data as a store does. `rejoin` is a step, and the replicas that then take what is in flight.
    With `block_values`, the spectral rule cuts matrices into blocks of at least so many values.
    """
    rule = ReferenceRule(merge, outer_lr, outer_momentum, momentum_warmup_steps, outer_optimizer, block_values)
    copies = [copy.deepcopy(model) for _ in range(replicas)]
    inner = [each.configure_optimizers() for each in copies]
    shards = sorted(range(replicas * data_ranks), key=lambda index: index % replicas * by_site)
    streams = [shard_batches(model, index, len(shards)) for index in shards]
    local = [dict(each.named_parameters()) for each in copies]
    dtype = next(model.parameters()).dtype
    G = {name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for name, p in local[0].items()}
    shares = None if blocks_by_tensor else data_ranks if blocks_by_rank else 1
    ups, down = [Wire(compression, shares) for _ in range(replicas)], Wire(None if by_site else compression, shares)

    members, loads = [[] for _ in range(fragments)], [0] * fragments
    for name, p in sorted(local[0].items(), key=lambda item: (not item[1].requires_grad, -item[1].numel())):
        members[loads.index(min(loads))].append(name)
        loads[loads.index(min(loads))] += p.numel()
    in_flight, applied_at, trained = [], [0] * fragments, set()

    def launch(fragment, step, overlap=overlap_steps, ending=None):
        updates, names = {}, sorted(trained & set(members[fragment]))
        trained.difference_update(names)
        sent = [up({name: G[name] - its[name].detach() for name in names}) for up, its in zip(ups, local, strict=True)]
        for name in names:
            d = sum(its[name] for its in sent) / replicas
            updates[name] = rule.update(name, G[name], d, replicas, step, ending)
        updates = down(updates)
        in_flight.append((step + overlap, fragment, updates, list(local)))

    def apply(until, step):
        while in_flight and in_flight[0][0] <= until:
            _, fragment, updates, takers = in_flight.pop(0)
            applied_at[fragment] = step
            for name in members[fragment]:
                G[name] -= updates.get(name, 0)
                for weights in takers:
                    weights[name].data.copy_(G[name])
            if fragment == fragments - 1:
                for same in zip(*(each.buffers() for each in copies), strict=True):
                    merged = torch.stack(same).mean(0) if same[0].is_floating_point() else same[0].clone()
                    for buffer in same:
                        buffer.copy_(merged)

    for step in range(1, steps + 1):
        for replica, (each, optimizers) in enumerate(zip(copies, inner, strict=True)):
            if before_step:
                before_step(each, step)
            each.zero_grad()
            for stream in streams[replica * data_ranks : (replica + 1) * data_ranks] * accumulate:
                batch = [part.to(dtype) if part.is_floating_point() else part for part in next(stream)]
                with torch.autocast("cpu", enabled=autocast):
                    loss = each.loss(batch)
                (loss / (accumulate * data_ranks)).backward()
            if clip:
                nn.utils.clip_grad_norm_(each.parameters(), clip)
            optimizers["optimizer"].step()
            optimizers["lr_scheduler"]["scheduler"].step()
        trained.update(name for name, p in local[0].items() if p.requires_grad)
        parts = rule.parts_of_round((step - 1) // sync_every)
        for fragment in range(fragments):
            if parts and step * parts // sync_every > (step - 1) * parts // sync_every:
                launch(fragment, step, overlap=0)
            elif not parts and (step - 1) % sync_every + 1 == (fragment + 1) * sync_every // fragments:
                launch(fragment, step)
        apply(step, step)
        for _, _, updates, takers in in_flight if step == rejoin[0] else ():
            for weights in [takers.pop(replica) for replica in sorted(rejoin[1], reverse=True)]:
                for name, update in updates.items():
                    weights[name].data.copy_(G[name] - update)
    apply(float("inf"), steps)
    trained.update(name for name, p in local[0].items() if p.requires_grad and rule.is_spectral)
    for fragment in range(fragments):
        if rule.is_spectral:
            launch(fragment, steps, ending="after steps" if applied_at[fragment] < steps else "after a sync")
        elif applied_at[fragment] < steps:
            launch(fragment, steps)
    apply(float("inf"), steps)
    return weights_of(copies[0])
