"""When a training site looks whether the others have reached the next sync."""

import pytest

from lightning_diloco.store.protocol.pacing import pause_between_polls

ROUND_SECONDS = 10


def polls_until(arrival, is_slow):
    times = [0]
    while times[-1] < arrival:
        times.append(times[-1] + pause_between_polls(times[-1], ROUND_SECONDS, is_slow))
    return times[1:]


@pytest.mark.parametrize("arrival", [9.6, 9.8, 10, 10.2, 10.4])
def test_a_slow_site_notices_the_others_within_three_percent_of_their_round(arrival):
    polls = polls_until(arrival, is_slow=True)
    assert polls[-1] - arrival <= 0.03 * ROUND_SECONDS and len(polls) <= 15


def test_a_site_that_keeps_up_polls_only_in_the_second_half_of_a_round():
    polls = polls_until(ROUND_SECONDS, is_slow=False)
    assert polls[0] == ROUND_SECONDS / 2 and len(polls) <= 7
