"""Case ids and feature names are stored in users' results and expectations files, so they keep their meanings."""

import pytest
from released_tools import SUITES, read_json, read_text

from opconform.expectations.conditions import spelled
from opconform.expectations.patterns import Pattern, matched_features
from opconform.language import parse_case


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_id_reads_back_unchanged(suite):
    lines = read_text(f"suites/{suite}.txt.xz").splitlines()
    assert lines
    assert [line for line in lines if parse_case(line).id != line] == []


def test_features_keep_their_names_and_values():
    changed = []
    for line, then in read_json("features.json.xz").items():
        now = {name: spelled(value) for name, value in matched_features(parse_case(line).last).items()}
        changed += [(line, name, value, now.get(name)) for name, value in then.items() if now.get(name) != value]
    assert changed == []


def test_features_are_still_keys_of_where():
    names = {}
    for line, features in read_json("features.json.xz").items():
        names.setdefault(parse_case(line).last.op, {}).update(features)
    for op, where in names.items():
        for selector in ({"op": op}, {}):
            pattern = Pattern.from_toml({**selector, "where": where, "status": "wrong", "reason": "known"})
            assert pattern.where.keys() == where.keys()
