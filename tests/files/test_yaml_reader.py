"""Long lists of numbers take a short cut, which must never show."""

import pytest

from mlp_select import InputError
from mlp_select.files.yaml_files import Aliases, parse_yaml

NUMBERS = ",\n  ".join(["1, -0.5, 1.0e-05, 2E3, 0"] * 20)


def outcome(text, aliases):
    try:
        return repr(parse_yaml(text, aliases))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    "template",
    [
        "a: [#]\nb:\n- [#]\n- {c: [[#], [7, #]]}",
        '{"a":[#]}',
        "a: &x [#]\nb: *x",
        "a: !!seq [#]",
        "a: '[#]'\nb: [3, #]",
        "a: |\n  [#]\nb: [3, #]",
        "a: text [#]",
        "a: [#] text",
        "a: [#, ]",
        "a: [#, +1, .5, 1., 007, 1e, --, 1 2]",
        f"a: [#, {'9' * 50}]",
        "a: [#]\na: 2",
        "a: [#]\nb: [",
        "? [#]\n: 1",
        "a: !mlp-select-numbers []\nb: '[#]'",
    ],
)
def test_the_result_is_that_of_the_plain_parse(template):
    text = template.replace("#", NUMBERS)
    assert outcome(text, None) == outcome(text, Aliases())  # a file in pieces takes no short cut


def test_the_numbers_keep_their_types():
    assert repr(parse_yaml(f"[{NUMBERS}]")) == repr([1, -0.5, 1e-5, 2000.0, 0] * 20)
