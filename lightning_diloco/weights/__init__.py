"""The global weights `G` and the global buffers, and how they are laid out over a replica's ranks.

- A fragment is the part of the model that one sync moves. It consists of segments.
- A segment is `G` of several parameters, laid end to end.
- The holders of a segment are the ranks of a replica that have its parameters. Each keeps one share of it.
- A bucket is a range of a share that travels as one message.
- The owner of a range is the replica that takes its outer step.
- A block is a matrix, or some rows of a very tall one.
"""
