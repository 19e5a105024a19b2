"""Parity with TabICLv2: on a stored case always, and on the live `tabicl` where it is installed."""

import dataclasses
import importlib.util
import os

import jax
import numpy as np
import pytest

from tabloop_jax import (
    TabLoop,
    TabLoopClassifier,
    TabLoopError,
    TabLoopRegressor,
    cli,
    load_weights,
    weights,
)
from tabloop_jax.tabicl_import import HUB_FILE, HUB_REPOSITORY, convert_weights
from tabloop_jax.tables import HostTable, stack
from tests import oracle
from tests.helpers import DATA, TINY

live = pytest.mark.skipif(not importlib.util.find_spec("tabicl"), reason="needs tabicl and PyTorch")
SMALL = dataclasses.replace(
    TINY,
    column_blocks=2,
    inducing_vectors=5,
    row_blocks=2,
    icl_blocks=3,
    icl_heads=4,
    ffn_factor=3,
    injection="none",
    loops=1,
)


@pytest.fixture(scope="module")
def stored():
    arrays = dict(np.load(DATA / "tabicl_reference.npz"))
    return arrays, weights.Weights(SMALL, convert_weights(arrays, SMALL))


def our_logits(loaded, widths):
    tables = [HostTable(*oracle.numeric_table(m), oracle.CONTEXT) for m in widths]
    logits = jax.jit(TabLoop(loaded.config).logits)(loaded.params, stack(tables, 24, 12))
    return np.asarray(logits)[:, oracle.CONTEXT : 20]


def our_probabilities(checkpoint, classes=3):
    x, y, test = oracle.mixed_table(classes)
    return TabLoopClassifier(checkpoint, n_estimators=1).fit(x, y).predict_proba(test)


def test_logits_match_the_stored_case(stored):
    arrays, loaded = stored
    expected = np.stack([arrays[f"logits_{m}"] for m in oracle.WIDTHS])
    assert expected.std(axis=1).mean() > 0.01
    np.testing.assert_allclose(our_logits(loaded, oracle.WIDTHS), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("classes", [3, 25])
def test_probabilities_match_the_stored_case(stored, classes, tmp_path):
    arrays, loaded = stored
    loaded.save(tmp_path / "model.safetensors")
    ours = our_probabilities(tmp_path / "model.safetensors", classes)
    np.testing.assert_allclose(ours, arrays[f"probabilities_{classes}"], atol=1e-5, rtol=0)


@live
def test_the_full_size_baseline_matches(tmp_path):
    path = tmp_path / "full.ckpt"
    peer = oracle.write_checkpoint(path, 0.03)
    expected = np.stack([oracle.logits(peer, *oracle.numeric_table(m)) for m in (3, 11)])
    assert expected.std() > 0.3
    np.testing.assert_allclose(our_logits(load_weights(path), (3, 11)), expected, atol=2e-5, rtol=0)
    np.testing.assert_allclose(
        our_probabilities(path), oracle.probabilities(path, 3), atol=1e-4, rtol=0
    )


@live
def test_the_rope_layout_is_converted_and_never_guessed(tmp_path):
    import torch

    path, exported = tmp_path / "pairs.ckpt", tmp_path / "pairs.safetensors"
    oracle.write_checkpoint(path, 0.15, **oracle.SMALL, row_rope_interleaved=True)
    expected = oracle.probabilities(path, 3)
    np.testing.assert_allclose(our_probabilities(path), expected, atol=1e-5)

    saved = torch.load(path)
    del saved["config"]["row_rope_interleaved"]
    torch.save(saved, path)
    with pytest.raises(TabLoopError, match="row_rope_interleaved"):
        load_weights(path)
    assert not cli.main(
        ["export", f"--checkpoint={path}", f"--output={exported}", "--rope=interleaved"]
    )
    np.testing.assert_allclose(our_probabilities(exported), expected, atol=1e-5)


@live
def test_a_checkpoint_cannot_run_code_or_be_another_architecture(tmp_path):
    import torch

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"config": MakesAFolder(), "state_dict": {}}, tmp_path / "code.ckpt")
    with pytest.raises(TabLoopError, match="plain weights"):
        load_weights(tmp_path / "code.ckpt")
    assert not (tmp_path / "made").exists()
    torch.save({"config": {"max_classes": 7}, "state_dict": {}}, tmp_path / "other.ckpt")
    with pytest.raises(TabLoopError, match="max_classes is 7"):
        load_weights(tmp_path / "other.ckpt")


@live
def test_the_released_name_asks_the_hub_once(tmp_path, monkeypatch):
    path, asked = tmp_path / HUB_FILE.format("classifier"), []
    oracle.write_checkpoint(path, 0.15, **oracle.SMALL)

    def download(*request):
        asked.append(request)
        if len(asked) == 1:
            raise ConnectionError
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(TabLoopError, match=HUB_REPOSITORY):
        load_weights("tabicl-v2")
    assert load_weights("tabicl-v2") is load_weights("tabicl-v2")
    assert asked == [(HUB_REPOSITORY, "tabicl-classifier-v2-20260212.ckpt")] * 2
    weights._download_once.cache_clear()


@live
def test_the_regressor_matches(tmp_path):
    from tabicl import TabICLRegressor

    path, levels = tmp_path / "regressor.ckpt", [0.0005, 0.1, 0.4567, 0.9, 0.9995]
    oracle.write_checkpoint(path, 0.15, **oracle.SMALL, max_classes=0, bias_free_ln=True)
    x, _, test = oracle.mixed_table(2)
    y = 40 + 7 * np.tanh(x["heavy"].to_numpy())
    peer = TabICLRegressor(n_estimators=1, model_path=path, allow_auto_download=False, device="cpu")
    peer.fit(x, y)
    expected = np.c_[peer.predict(test), peer.predict(test, output_type="quantiles", alphas=levels)]
    ours = TabLoopRegressor(path, n_estimators=1).fit(x, y).predict_with_quantiles(test, levels)
    members = TabLoopRegressor(path).fit(x, y).ensemble_.members
    assert not any(member.view.decorrelated for member in members)
    assert expected[:, 2].std() > 1e-3 * y.std()
    np.testing.assert_allclose(ours, expected, atol=1e-4 * y.std(), rtol=0)
