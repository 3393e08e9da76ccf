"""The DiLoCo loop, shared by all front ends and transports. Start reading at `loop.py`."""
