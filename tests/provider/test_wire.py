from contextvars import copy_context

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pulumi.runtime.proto import provider_pb2
from pydantic_core import to_json

from gpufleet import masking
from gpufleet.provider.protocol import wire

SCALARS = st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
)


@given(VALUES, VALUES)
def test_values_and_their_secrecy_survive(plain, hidden):
    decoded = wire.decode(wire.encode({"plain": plain, "hidden": hidden}, {"hidden"}))
    assert (decoded.known, decoded.secret) == ({"plain": plain, "hidden": hidden}, {"hidden"})


def test_a_secret_or_an_unknown_deep_inside_marks_the_whole_property():
    struct = wire.encode({"late": {"ids": ["a", wire.UNKNOWN]}, "mixed": {}})
    struct["mixed"].CopyFrom(wire.encode({"key": "k"}, {"key"}))
    assert wire.decode(struct) == wire.Properties({"mixed": {"key": "k"}}, {"late"}, {"mixed"})


def test_an_output_is_secret_if_it_holds_a_secret_of_the_inputs_and_a_finding_is_masked(monkeypatch):
    monkeypatch.setattr(masking, "_known", set())
    inputs = {"settings": {"TOKEN": "hunter2"}, masking.SECRETS_INPUT: ["hunter2", "of-a-sibling"]}
    finding = {"severity": "fail", "message": "of-a-sibling is no adapter"}
    outputs = {"env": {"URL": "u:hunter2@h"}, "ids": {"hunter2": 1}, "by_chance": "of-a-sibling", "findings": [finding]}
    recorded = wire.encode(outputs)

    def call():
        wire.learn_secrets(provider_pb2.CreateRequest(properties=wire.encode(inputs, inputs)))
        return wire.decode(sent := wire.encode(outputs)), wire.exposed(recorded), wire.exposed(sent)

    sent, before, after = copy_context().run(call)
    assert (sent.secret, sent.known["findings"][0]["message"]) == ({"env", "ids"}, "[secret] is no adapter")
    assert (sorted(before), after) == (["env", "findings", "ids"], [])


@pytest.mark.parametrize("secret", ["x7", 'say "when"', "C:\\key", "two\nlines", "ключ"])
def test_a_secret_is_found_in_state_that_is_stored_as_json_text(secret):
    def stored(label):
        return to_json({"train-0": {"labels": [label], "id": "ax7b"}}).decode()

    assert [masking.holds_any(stored(label), [secret]) for label in (secret, "other")] == [True, False]
