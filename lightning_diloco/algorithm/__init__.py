"""The algorithm on plain tensors: the outer rule, codecs, the schedule and the outlier guard."""
