"""A loop that Fabric launches itself, and that never calls `finish`. Takes the start method."""

import sys

import lightning as L

from lightning_diloco.fabric import DiLoCoFabricStrategy
from tests.fabric.loops import WORKED, Worked


def train(fabric):
    worked = Worked(fabric).train(3)
    with fabric.strategy.global_weights():
        return worked.weight


if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=DiLoCoFabricStrategy(start_method=sys.argv[1], **WORKED))
    if sys.argv[1] == "popen":
        fabric.launch()
        fabric.print("weight", train(fabric))
    else:
        print("weight", fabric.launch(train))
