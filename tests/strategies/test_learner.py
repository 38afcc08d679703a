"""The learner, on examples that are plain numbers."""

from hypothesis import given
from hypothesis import strategies as st

from dtensor_explore.strategies.learner import Predicate, ask, best_guard, bits_of, classify

NUMBERS = list(range(-30, 31))
PREDICATES = [
    Predicate("it is even", lambda n: n % 2 == 0, opposite="it is odd"),
    Predicate("it is positive", lambda n: n > 0, opposite="it is not positive"),
    Predicate("3 divides it", lambda n: n % 3 == 0, opposite="3 does not divide it"),
    Predicate("it is 0", lambda n: n == 0, 2, opposite="it is not 0"),
    Predicate("it is above 0.5", lambda n: n > 0.5, 3, opposite="it is below 0.5"),
]


def guard_for(holds, predicates, examples):
    good = bits_of(map(holds, examples))
    everything = (1 << len(examples)) - 1
    found = best_guard([ask(p, examples) for p in predicates], good, everything & ~good, everything)
    return found and [predicate.words for predicate in found[0]]


def test_a_guard_is_the_cheapest_that_shuts_out_every_failure():
    words = guard_for(lambda n: n > 0 and n % 2 == 0, PREDICATES, NUMBERS)
    assert sorted(words) == ["it is even", "it is positive"]
    assert guard_for(lambda n: True, PREDICATES, NUMBERS) == []
    assert guard_for(lambda n: n == 7, PREDICATES, NUMBERS) is None


def test_a_predicate_comes_after_the_one_that_makes_it_safe_to_ask():
    predicates = [
        Predicate("n > 0", lambda n: None if n is None else n > 0),
        Predicate("n is not None", lambda n: n is not None),
    ]
    words = guard_for(lambda n: n is None or n > 0, predicates, [*NUMBERS, None])
    assert words == ["n is not None", "n > 0"]


def test_classes_are_few_and_in_the_cheapest_words():
    classes = classify(PREDICATES, NUMBERS, ["up" if n > 0 else n % 2 for n in NUMBERS])
    assert [(each.label, set(each.words.split(", and "))) for each in classes] == [
        ("up", {"it is positive"}),
        (0, {"it is not positive", "it is even"}),
        (1, {"it is not positive", "it is odd"}),
    ]


@given(st.lists(st.integers(0, 2), min_size=12, max_size=12))
def test_each_example_is_in_one_class_whose_guard_says_so(table):
    labels = [table[n % 12] for n in NUMBERS]
    classes = classify(PREDICATES, NUMBERS, labels)
    assert sorted(i for each in classes for i in each.members) == list(range(len(NUMBERS)))
    for each in classes:
        assert {labels[i] for i in each.members} == {each.label}
        passing = [i for i, n in enumerate(NUMBERS) if all(p.test(n) for p in each.guard)]
        assert set(passing) >= set(each.members)
        assert (passing == each.members) == each.exact == ("some cases" not in each.words)
