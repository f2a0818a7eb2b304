import numpy as np
import pytest
from PIL import Image, ImageFilter

import bicrcl
from bicrcl.data.changes import shrunk
from bicrcl.data.views import KINDS, is_changed
from bicrcl.learning.ledger import pages
from support import CLASSES, picture


def tissue(label, key, hue=0, blur=0):
    random = np.random.default_rng([label == "ill", key])
    grey = 140 + 60 * np.sin(np.arange(32))[:, None, None] + random.normal(0, 10, (32, 32, 1))
    shift = hue * (label == "ill") + random.normal(0, 0.5)
    pixels = (grey + np.array([30 + shift, -30, 10 - shift])).clip(0, 255).astype(np.uint8)
    return shrunk(pixels, 1 - blur * (label == "ill") * random.uniform(0.7, 1.3)), label


def kinds_learnt(model):
    (page,) = pages(model.state).values()
    stored = page.entries([*range(len(page.ids))]).views
    return {
        change.kind for views in stored for view in views if is_changed(view) for change in view
    }


@pytest.mark.parametrize("sign", [{"hue": 6}, {"blur": 0.45}])
def test_no_change_erases_a_diagnosis(train, sign):
    data, unseen = (
        [tissue(label, key, **sign) for label in ("ill", "well") for key in keys]
        for keys in (range(80), range(100, 200))
    )
    viewed, plain = (train(data, epochs=0, projection=1024, changed_views=n) for n in (2, 0))
    assert viewed.evaluate(unseen)["accuracy"] >= plain.evaluate(unseen)["accuracy"] - 2 > 80
    if "hue" in sign:
        assert "shrunk" in kinds_learnt(viewed) and "stained" not in kinds_learnt(viewed)


@pytest.mark.slow
def test_a_lower_resolution_is_left_out_where_a_slight_blur_is_the_label(real_data):
    files = sorted((real_data / "blood" / "train").rglob("*.jpg"))[::3]
    cells = [Image.open(file).crop((92, 92, 268, 268)) for file in files]
    data = [
        (c.filter(ImageFilter.GaussianBlur(n % 2 / 2)), "ab"[n % 2]) for n, c in enumerate(cells)
    ]
    kinds = kinds_learnt(bicrcl.train(data, preset="fast", epochs=0, precision="fp32"))
    assert "exposed" in kinds and "shrunk" not in kinds


def test_changes_that_do_no_harm_are_all_learnt_and_make_the_model_steadier(train):
    data, unseen = (
        [(picture(label, key), label) for label in CLASSES for key in keys]
        for keys in (range(70), range(100, 110))
    )
    viewed, plain = (train(data, epochs=0, projection=1024, changed_views=n) for n in (2, 0))
    assert kinds_learnt(viewed) >= {name for name, kind in KINDS.items() if kind.chance}
    darker = [((0.85 * pixels).astype(np.uint8), label) for pixels, label in unseen]

    def moved(model):
        clean, changed = ([pixels for pixels, _ in images] for images in (unseen, darker))
        return np.abs(model.predict_proba(clean) - model.predict_proba(changed)).mean()

    assert moved(viewed) < 0.8 * moved(plain)
