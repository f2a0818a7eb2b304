import torch

from bicrcl.config import Config
from bicrcl.data.targets import Targets
from bicrcl.history.records import TaskRecord
from bicrcl.learning.distributed import DistributedContext
from bicrcl.learning.ridge import fit_heads
from bicrcl.learning.rows import Entries, Rows, RowTable, round_rows
from bicrcl.learning.state import RunState
from bicrcl.learning.statistics import packed
from bicrcl.nn.gram import RECENT
from bicrcl.nn.heads import AnalyticHeads


def test_two_shards_of_a_large_task_add_up_and_leave_the_earlier_sums_alone(monkeypatch):
    generator, config, count = torch.Generator().manual_seed(0), Config(projection=400), 3 * RECENT
    heads, index = AnalyticHeads(8, 8, config, generator), torch.arange(count)
    columns = torch.ones(count).double(), (index % 5 == 1).byte(), [[()]] * count
    rows = Rows.of(Entries(Targets(index.numpy() % 2), *columns))
    first, second = (
        RowTable(heads, rows, round_rows(features))
        for features in torch.randn(2, count, 1, 8, generator=generator)
    )
    state = RunState([TaskRecord(["a", "b"], {"a": count // 2, "b": count // 2})])
    state.statistics = packed(fit_heads(first, state, config, DistributedContext(), False).kept)
    alone = fit_heads(second, state, config, DistributedContext(), False)

    sent = []

    def all_reduce(process, tensor):
        tensor.add_(sent.pop(0)) if process.is_main else sent.append(tensor.clone())

    monkeypatch.setattr(DistributedContext, "all_reduce", all_reduce)
    fit_heads(second, state, config, DistributedContext(1, 2), False)
    assert sent
    shared = fit_heads(second, state, config, DistributedContext(0, 2), False)
    torch.testing.assert_close(packed(shared.kept), packed(alone.kept))
    torch.testing.assert_close(shared.weights, alone.weights)
    again = fit_heads(second, state, config, DistributedContext(), False)
    assert torch.equal(again.weights, alone.weights)
