import pytest

from requant.passes.search import ScoredOption, share_out, steps_by_worth


def test_steps_go_by_harm_removed_for_the_cost():
    dear = [
        ScoredOption("a8", 9, 0),
        ScoredOption("a-needless", 8.9, 2),
        ScoredOption("a16", 1, 4),
        ScoredOption("a-float", 0, 10),
    ]
    cheap = [ScoredOption("b8", 3, 0), ScoredOption("b-worse", 4, 0), ScoredOption("b-float", 0, 1)]
    assert [step.after.option for step in steps_by_worth([dear, cheap])] == ["b-float", "a16", "a-float"]


@pytest.mark.parametrize("count", [64, 4096])
def test_a_culprit_is_found_in_a_bounded_number_of_trials(count):
    trials = []

    def measure(group):
        trials.append(group)
        return 5.0 * (37 in group)

    harms = share_out([range(count)], dict.fromkeys(range(count), 1.0), measure, 24, 0.1)
    assert {item for item, harm in harms.items() if harm} == {37} and harms[37] == 5 and len(trials) <= 25
