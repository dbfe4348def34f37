"""Device.predict, against the exported model."""

import numpy as np
import pytest

from tests import predictions

pytestmark = pytest.mark.slow
_PREDICT = """(examples) => Promise.all(examples.map(async (example) => {
  const { values, probabilities, className, round } = await device.predict(example);
  return { values: [...values], probabilities: [...probabilities], className, round };
}))"""


def predict(tab, case):
    rows = zip(*case.examples.values(), strict=True)
    found = tab.run(_PREDICT, [dict(zip(case.examples, row, strict=True)) for row in rows])
    return {name: [each[name] for each in found] for name in found[0]}


@pytest.mark.parametrize("name", predictions.NAMES)
def test_predict_gives_what_the_exported_model_does(name, gateway, new_tab):
    case = predictions.case(name)
    gateway.release(case.folder, 3, case.weights)
    found = predict(new_tab().start(), case)
    np.testing.assert_allclose(found["values"], case.values, atol=1e-5, rtol=0)
    np.testing.assert_allclose(found["probabilities"], case.probabilities, atol=1e-5, rtol=0)
    assert found["className"] == case.class_names and set(found["round"]) == {3}
    assert gateway.requests == ["model", "blobs", "blobs", "blobs"]


def test_it_follows_the_newest_model_and_keeps_it_for_when_there_is_no_server(gateway, new_tab):
    case, tab = predictions.case("raw_columns"), new_tab().start(modelSeconds=60)
    assert "no model to predict with yet" in tab.run("device.predict({}).catch(String)")
    gateway.release(case.folder, 3, bytes(len(case.weights)))
    tab.until("model")
    assert np.equal(predict(tab, case)["probabilities"], 0.5).all()
    gateway.release(case.folder, 4, case.weights)
    assert tab.until("model", 2)[1]["round"] == 4 and gateway.requests.count("blobs") == 4
    gateway.release(case.folder, 5, b"1234")
    assert "weights do not fit" in tab.until("failed")[0]["reason"]
    assert "no column 'sex'" in tab.run("device.predict({ age: 1 }).catch(String)")

    tab.page.reload()
    tab.start(url="/nowhere", modelSeconds=60)
    assert set(predict(tab, case)["round"]) == {4}
    tab.page.context.set_offline(True)
    np.testing.assert_allclose(predict(tab, case)["values"], case.values, atol=1e-5, rtol=0)
    tab.call("erase")
    assert "no model" in tab.run("device.predict({}).catch(String)") and tab.stored("models") == 0
    tab.call("close")
    assert "closed" in tab.run("device.predict({}).catch(String)")
