"""The global weights and buffers, and how they are laid out over a replica's ranks."""
