"""What happens inside one replica: ZeRO-1, pipelines, shared parameters, gradients and their clipping."""
