"""The loop that every front end drives and every transport serves. Start reading at `loop.py`."""
