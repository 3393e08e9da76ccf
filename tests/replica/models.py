"""One tiny model that can take every layout, and what it takes to compare its parts with the unsplit model."""

import os

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local
from tests.ranks import run
from tests.training import make_trainer

FAST = {"sync_every": 3, "momentum_warmup_steps": 6}
# Two ranks don't divide the vocabulary.
VOCABULARY, WIDTH, HIDDEN = 11, 6, 10


def tokens(size=96):
    inputs = torch.randint(VOCABULARY, (size, 5), generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, (inputs * 3 + 1) % VOCABULARY)


def token_loss(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Tiny(L.LightningModule):
    """An embedding, blocks and a head, under AdamW with two groups and a scheduler.

    `tensor`: "rows" or "columns", how the embedding and head are sharded. Norms stay plain either way.
    `fsdp`: "blocks" leaves the rest plain, "parts" shards each part alone, and "root" ends with the model itself.
    `tied`: the head is the embedding's weight. `stages`: what `configure_pipeline` returns.
    """

    def __init__(self, stages=2, tensor=None, fsdp=None, tied=True, size=96, batch_size=4, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(max(2, stages)))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight
        self.is_configured = False

    def configure_model(self):
        if self.is_configured or self.device_mesh is None:
            return
        self.is_configured = True
        if self.hparams.tensor:
            parallelize_module(self, self.device_mesh["tensor_parallel"], self.tensor_plan())
        if self.hparams.fsdp:
            extra = {"blocks": [], "parts": [self.embed, self.head], "root": [self]}[self.hparams.fsdp]
            for module in [*self.blocks, *extra]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def tensor_plan(self):
        by_rows, by_columns = RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())
        embed, head = (by_rows, by_columns) if self.hparams.tensor == "rows" else (by_columns, by_rows)
        return {"embed": embed, "blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel(), "head": head}

    def configure_pipeline(self):
        stages = [[] for _ in range(self.hparams.stages)]
        for index, block in enumerate(self.blocks):
            stages[index * len(stages) // len(self.blocks)].append(block)
        stages[0].insert(0, self.embed)
        stages[-1].append(self.head)
        return [nn.Sequential(*modules) for modules in stages]

    def forward(self, inputs):
        return nn.Sequential(*self.configure_pipeline())(inputs)

    def loss(self, batch):
        return token_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.trainer.strategy.pipeline_step(batch[0], batch[1], token_loss)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.trainer.strategy.pipeline_step(batch[0], batch[1], token_loss), sync_dist=True)

    def configure_optimizers(self):
        named = dict(self.named_parameters())
        gentle = [name for name in named if name.startswith("embed") or name.endswith("bias")]
        groups = [{"params": [named.pop(name) for name in gentle], "lr": 0.005}, {"params": list(named.values())}]
        optimizer = self.build_optimizer(groups)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def build_optimizer(self, groups):
        return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)

    def train_dataloader(self):
        return DataLoader(tokens(self.hparams.size), batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(tokens(24), batch_size=6)


def parts_of(model):
    """This rank's `state_dict`, as (whole shape, offset, local part) by name."""
    return {name: (v.shape, Shard.of(v).offset, local(v).cpu().clone()) for name, v in model.state_dict().items()}


def assemble(ranks_parts):
    """The unsplit `state_dict` from `parts_of` on all ranks. Values that several ranks hold must be the same bits."""
    state, seen = {}, {}
    for parts in ranks_parts:
        for name, (shape, offset, part) in parts.items():
            where = tuple(slice(start, start + size) for start, size in zip(offset, part.shape, strict=True))
            whole, filled = state.setdefault(name, part.new_zeros(shape)), seen.setdefault(name, torch.zeros(shape))
            assert ((whole[where] == part) | (filled[where] == 0)).all(), f"ranks disagree on {name}"
            whole[where], filled[where] = part, 1
    assert all(filled.all() for filled in seen.values())
    return state


def check(ranks_parts, expected, tolerance=1e-5):
    weights = assemble(ranks_parts)
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=tolerance)
    return weights


def run_each(size, scenarios, nodes=1):
    """Run the functions in `scenarios` in one launch. Returns, by name, a list with each rank's result."""
    ranks = run(_call_each, size, scenarios, nodes=nodes)
    return {name: [results[name] for results in ranks] for name in scenarios}


def _call_each(scenarios):
    return {name: scenario() for name, scenario in scenarios.items()}


def trainer_for(strategy, **options):
    """A Trainer for 7 steps, which are two rounds and a third. One launch can run many."""
    if torch.distributed.is_initialized():  # the end of a run removes the variable
        os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
    return make_trainer(FAST | strategy, **{"max_steps": 7, "limit_val_batches": 0} | options)


def fit(model, strategy, **options):
    trainer_for(strategy, **options).fit(model)
    return parts_of(model)
