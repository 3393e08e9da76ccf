"""DiLoCo for Lightning Fabric. Importing it registers the strategy names there."""

from lightning_diloco.fabric.strategy import DiLoCoFabricStrategy

__all__ = ["DiLoCoFabricStrategy"]
