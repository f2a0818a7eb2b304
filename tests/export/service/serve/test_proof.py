"""The proof against made-up servers, each with one fault. test_updates.py has a real one."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl_export import export
from bicrcl_export.service.serve.proof import CYCLE, Proof, answer_of
from support import write_classes


@pytest.fixture(scope="module")
def proofs(versions, train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proof")
    model = train(write_classes(folder / "data", ["ant"], 12), preset="paper")
    export(model, folder / "bundle", precision="fp32", device="cpu")
    bundles = {"both": versions, "int8 cascade": f"{versions}@2", "one class": folder / "bundle"}
    models = {name: bicrcl.load(path, device="cpu") for name, path in bundles.items()}
    proofs = {name: Proof(model, model.manifest.precision) for name, model in models.items()}
    return proofs | {"one class in int8": Proof(models["one class"], "int8")}


@pytest.fixture(params=["both", "int8 cascade", "one class", "one class in int8"])
def proof(proofs, request):
    return proofs[request.param]


def stale(proof, is_faulty, instances=1, only=None):
    """Its instances take turns. A faulty execution leaves the buffer as the last one filled it."""
    turns, executions = itertools.cycle(range(instances)), defaultdict(int)
    buffers = {}

    def ask(pixels):
        instance, found = next(turns), answer_of(proof.model, pixels)
        executions[instance] += 1
        for name, values in found.items():
            buffer = buffers.setdefault((instance, name), values[[0] * 64])
            if not is_faulty(instance, executions[instance], len(pixels)) or only not in (
                None,
                name,
            ):
                buffer[: len(values)] = values
            found[name] = buffer[: len(values)].copy()
        return found

    return ask


def test_the_requests_differ_and_a_sound_server_passes(proof):
    asked = []
    count = proof.run(lambda pixels: asked.append(pixels) or answer_of(proof.model, pixels))
    assert count == len(asked) >= 12 and len({len(pixels) for pixels in asked}) >= 5
    for before, after in itertools.pairwise(asked):
        assert not any(map(np.array_equal, before, after))
    assert proof.run(stale(proof, lambda *_: False, 2), "cuda", 2) > count


@pytest.mark.parametrize("period", [2, 3, 6])
def test_one_stale_execution_in_a_cycle_of_any_instance_is_found(proof, period):
    for instances, phase in itertools.product((1, 3), range(period)):
        if (instances, period, phase) == (3, CYCLE, 1):
            continue  # only an instance's first execution, before which this fake has no buffer

        def is_faulty(instance, execution, _, instances=instances, phase=phase):
            return instance == instances - 1 and execution % period == phase

        with pytest.raises(CheckFailed, match=r"in request \d+ of \d+, a batch of \d+, image \d"):
            proof.run(stale(proof, is_faulty, instances), instances=instances)


@pytest.mark.parametrize("size", [1, 7, 16, 64])
def test_a_fault_at_one_batch_size_is_found_on_a_gpu(proof, size):
    with pytest.raises(CheckFailed, match=f"a batch of {size},"):
        proof.run(stale(proof, lambda _, __, rows: rows == size), "cuda")


def test_stale_heads_behind_a_sound_encoder_are_found(proof):
    with pytest.raises(CheckFailed, match="logits"):
        proof.run(stale(proof, lambda _, execution, __: execution % 6 > 2, only="logits"))


@pytest.mark.parametrize(
    "spoil",
    [
        np.flipud,
        lambda rows: np.roll(rows, 1, 0),
        lambda rows: rows[:1],
        lambda rows: rows * np.nan,
    ],
    ids=["reversed", "shifted", "short", "NaN"],
)
def test_spoilt_rows_are_found(proof, spoil):
    with pytest.raises(CheckFailed):
        proof.run(lambda x: {name: spoil(v) for name, v in answer_of(proof.model, x).items()})


@pytest.mark.parametrize("name", ["probabilities", "label", "confidence", "version"])
def test_each_later_step_is_checked_on_what_the_server_had(proofs, name):
    proof = proofs["both"]

    def ask(pixels, wrong=None):
        found = answer_of(proof.model, pixels)
        shares, _ = proof.model.run("fusion", logits=found["logits"])
        found |= {"probabilities": shares, "confidence": shares.max(1, keepdims=True)}
        found["label"] = np.array(proof.model.classes)[shares.argmax(1), None]
        found["version"] = np.full((len(pixels), 1), 1 + (wrong == "version"))
        return found | ({wrong: np.flipud(found[wrong])} if wrong else {})

    proof.run(ask)
    with pytest.raises(CheckFailed, match=name):
        proof.run(lambda pixels: ask(pixels, name))


@pytest.mark.parametrize("name", ["findings", "thresholds"])
def test_findings_are_checked_against_the_version_s_thresholds(findings_bundle, name):
    model = bicrcl.load(findings_bundle, device="cpu")

    def ask(pixels, wrong=None):
        found, scores = answer_of(model, pixels), model.scores(pixels)
        found |= {"probabilities": scores.probabilities, "findings": scores.answered}
        found["thresholds"] = np.tile(model.thresholds, (len(pixels), 1))
        return found | ({wrong: (1 - found[wrong]).astype(found[wrong].dtype)} if wrong else {})

    (proof := Proof(model, "int8")).run(ask)
    with pytest.raises(CheckFailed, match=name):
        proof.run(lambda pixels: ask(pixels, name))


def test_a_server_that_rounds_otherwise_passes(run, bundle):
    """Its features are off by as much as export lets each precision be."""
    model, random = bicrcl.load(bundle, device="cpu"), np.random.default_rng(0)
    for precision, share in (("fp32", 0.001), ("fp16", 0.02), ("int8", 0.25)):

        def ask(pixels, share=share):
            features = answer_of(model, pixels)["features"]
            noise = random.normal(size=features.shape).astype(np.float32)
            lengths = [np.linalg.norm(x, axis=-1, keepdims=True) for x in (features, noise)]
            features = features + share * noise * lengths[0] / lengths[1]
            learner = np.tile(np.int32([0, 1]), (len(pixels), 1))
            logits, unfamiliarity = model.run("heads", features=features, learner=learner)
            return {"features": features, "logits": logits, "unfamiliarity": unfamiliarity}

        assert Proof(model, precision).run(ask, "cuda") > 40
    in_bf16 = bicrcl.load(run, device="cpu", precision="bf16")
    proof = Proof(bicrcl.load(run, device="cpu"), "fp16")
    assert proof.run(lambda pixels: answer_of(in_bf16, pixels)) >= 12
