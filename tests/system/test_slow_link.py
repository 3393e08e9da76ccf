"""What crosses between two hosts in a real fit, by the interfaces' own counters."""

import time
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_diloco import DiLoCoStrategy
from tests import ranks
from tests.rigs.network import keep_packets_in_order

SYNC_EVERY, ROUNDS, WIDTH = 6, 3, 1500
OPENING_STEPS = 4 * SYNC_EVERY
MODEL_BYTES = 4 * WIDTH * WIDTH


class Talkative(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.mean_loss = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        self.mean_loss(loss)
        self.log("loss", loss, sync_dist=True, prog_bar=True)
        self.log("mean_loss", self.mean_loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class LinkReader(L.Callback):
    """Reads the counter before each round's first and last step. `barrier` is shared memory, off the link."""

    def __init__(self, link, barrier):
        self.link, self.barrier, self.readings = link, barrier, []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step < OPENING_STEPS:
            return
        position, replica = trainer.global_step % SYNC_EVERY, trainer.strategy.replica
        if position == 0:
            self.read()
        # The second replica begins its round only when the first is at the end of its own. If the first had to wait
        # for the second on the way, this would time out.
        if (replica, position) in ((1, 0), (0, SYNC_EVERY - 1)):
            self.barrier.wait()
        if position == SYNC_EVERY - 1:
            self.read()

    def read(self):
        self.barrier.wait()
        time.sleep(0.25)  # TCP delays its last acknowledgement by up to 0.2 s
        self.readings.append(self.link.sent_bytes())
        self.barrier.wait()


def _fit(link, barrier, ranks_per_host, folder):
    link.enter()
    keep_packets_in_order()
    reader = LinkReader(link, barrier)
    timed_save = ModelCheckpoint(folder, train_time_interval=timedelta(milliseconds=1))
    trainer = L.Trainer(
        strategy=DiLoCoStrategy(sync_every=SYNC_EVERY),
        accelerator="cpu",
        num_nodes=2,
        devices=ranks_per_host,
        max_steps=OPENING_STEPS + SYNC_EVERY * ROUNDS,
        max_time=timedelta(hours=1),
        gradient_clip_val=1.0,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        callbacks=[reader, timed_save, LearningRateMonitor("step")],
    )
    trainer.fit(Talkative(), DataLoader(torch.randn(200, WIDTH)))
    return reader.readings


@pytest.mark.parametrize("ranks_per_host", [1, 2])
@pytest.mark.system
def test_the_link_is_silent_between_syncs_and_carries_one_model_a_replica_in_each(link, tmp_path, ranks_per_host):
    barrier = ranks.PROCESSES.Barrier(2 * ranks_per_host, timeout=90)
    readings = ranks.run(_fit, 2 * ranks_per_host, link, barrier, ranks_per_host, tmp_path, nodes=2)[0]
    firsts, lasts = readings[0::2], readings[1::2]

    assert [last - first for first, last in zip(firsts, lasts, strict=True)] == [0] * ROUNDS
    for before, after in zip(lasts[:-1], firsts[1:], strict=True):
        assert 2 * MODEL_BYTES < after - before < 1.03 * 2 * MODEL_BYTES
    assert list(tmp_path.glob("*.ckpt")), "the timed checkpoint must still have fired"
