"""A body's text, which users store inside exported programs."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mge_syncbn import GraphError, Subgraph, subgraph, subgraph_fn
from mge_syncbn.dsl.record import Record
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, Subtensor, TypeCvt, WhereGreater
from tests.random_graphs import random_graphs

VERSION_1 = (
    '{"version":1,"name":"Mine","dtype":"float32","inputs":1,"steps":['
    '["Constant",[],{"value":[1,2],"dtype":"int32"}],["Reduce",[0,1],{"mode":"sum","axis":null}],'
    '["AllReduce",[2],{}],["Constant",[],{"value":"inf","dtype":"float32"}],["-",[0,3]],'
    '["WhereGreater",[4,0,5,0],{}],["TypeCvt",[6],{"dtype":"float16"}],'
    '["GetVarShape",[0],{"axis":1}]],"outputs":[7,8],"have_gradient":[true,false]}'
)


def body(inputs, f, c):
    (x,) = inputs
    total = f(AllReduce(), f(Reduce("SUM"), x, c((1, 2), "int32")))
    y = f(WhereGreater(), c(np.inf), x, f("-", x, total), x)
    return (f(TypeCvt(np.float16), y), f(GetVarShape(1), x)), (True, False)


def test_version_1_keeps_its_meaning():
    assert subgraph("Mine", "float32", None, 1)(body).record.text == VERSION_1
    y, channels = Subgraph(Record.parse(VERSION_1))(np.float32([[1, 2], [3, 4]]))
    assert (y.tolist(), y.dtype, channels.tolist()) == ([[-3, -4], [-1, -2]], "float16", [2])


WITH_GRADIENT = (
    '{"version":1,"name":"Mine","dtype":"float32","inputs":2,"steps":['
    '["Constant",[],{"value":"1.0","dtype":"int32"}],'
    '["Subtensor",[0,2],{"items":[[0,true,false,false,false]]}]],'
    '"outputs":[3],"have_gradient":[true],'
    '"backward":{"steps":[["*",[4,1]]],"gradients":[5,null]},"follows_megengine":true}'
)


def test_so_do_its_custom_gradients_and_rules():
    @subgraph_fn("Mine", "float32", None, 2, custom_grad=True)
    def op(inputs, f, c):
        (g,) = yield (f(Subtensor([(0, 1, 0, 0, 0)]), inputs[0], c(1, "int32")),)
        yield g * inputs[1], None

    assert op.record.text == Record.parse(WITH_GRADIENT).text == WITH_GRADIENT


@given(random_graphs(synchronized=True))
def test_parsing_gives_the_same_text(graph):
    assert Record.parse(graph.op.record.text).text == graph.op.record.text


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from(["+", "nan", "Reduce", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("axis"), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data(), json_values)
def test_damaged_text_is_a_body_or_an_error(data, damage):
    part = document = json.loads(data.draw(st.sampled_from([VERSION_1, WITH_GRADIENT])))
    while isinstance(part, list | dict) and part and (part is document or data.draw(st.booleans())):
        keys = range(len(part)) if isinstance(part, list) else [*part, *{"steps"} & set(part)]
        holder, key = part, data.draw(st.sampled_from(keys))
        part = holder[key]
    holder[key] = damage
    try:
        record = Record.parse(json.dumps(document))
    except GraphError:
        return
    assert Record.parse(record.text).text == record.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print(1)", "not the text"),
        ("[" * 100_000, "not the text"),
        (VERSION_1.replace('"version":1', '"version":2'), "version 2"),
        (VERSION_1.replace('"-"', '"eval"'), "op 'eval'"),
        (VERSION_1.replace("[0,3]", "[0,-1]"), "earlier values"),
    ],
    ids=range(5),
)
def test_refusals(text, message):
    with pytest.raises(GraphError, match=message):
        Record.parse(text)
