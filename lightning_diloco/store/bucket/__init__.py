"""The files in a run's bucket: their format, and how they are read and written."""
