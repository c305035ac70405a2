"""Checkpoints, copies, and the changes that keep a server up to date."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from harness.support import HAS_TORCHSCRIPT, assert_same_bits, raises
from serrate import optim
from serrate.nn import EmbeddingTables, KeyedTable
from tests.keyed.support import Model, all_state, batch_on, one_table, rows_by_id, seeded
from tests.nn.support import assert_close, plain_step


def trained(device, **options):
    model, optimizer = seeded(device, **options)
    for _ in range(4):
        plain_step(model, optimizer, batch_on(device, 30, rows=400))
    model.tables.evict("item", unused_for=2)
    return model, optimizer


def by_state_dict(source, target, folder):
    for old, new in zip(source, target, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    return target


def by_distributed_checkpoint(source, target, folder):
    dcp.save(dict(zip("mo", get_state_dict(*source), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*target), strict=True)), checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"])
    return target


def by_pickle(source, target, folder):
    return pickle.loads(pickle.dumps(source))


def by_deepcopy(source, target, folder):
    return copy.deepcopy(source)


@pytest.mark.parametrize("way", [by_state_dict, by_distributed_checkpoint, by_pickle, by_deepcopy])
@pytest.mark.parametrize("target_steps", [0, 3])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_training_resumes_bit_for_bit_in_a_module_of_any_size(device, way, target_steps, tmp_path):
    options = {"dtype": torch.float16, "min_count": 2}
    source, model = trained(device, **options), Model(device, **options)
    target = model, optim.Adam(model.parameters(), lr=9)
    for _ in range(target_steps):
        plain_step(*target, batch_on(device, 200, rows=2000))
    target = way(source, target, tmp_path)
    for _ in range(3):
        batch = batch_on(device, 60, rows=900)
        assert_same_bits(plain_step(*target, batch), plain_step(*source, batch))
    assert_same_bits(all_state(*target), all_state(*source))


def test_a_state_dict_has_only_the_used_rows_and_survives_an_eviction(device):
    model, _ = trained(device)
    state, before = model.tables.state_dict(), rows_by_id(model.tables)
    assert state["item.weight"].untyped_storage().nbytes() == len(before) * 12 * 4
    model.tables.evict("item", keep=9)
    assert (
        dict(zip(state["item.ids"].tolist(), state["item.weight"].tolist(), strict=True)) == before
    )


def test_loading_only_the_table_leaves_each_id_its_own_optimizer_state(device):
    tables = one_table(device)
    optimizer = optim.RowWiseAdagrad(tables.parameters(), initial_accumulator_value=7)
    plain_step(
        lambda it: tables(it)["item"].sum(), optimizer, {"item": torch.tensor([1, 2, 2]).to(device)}
    )
    tables.load_state_dict({"item.ids": torch.tensor([5, 2]), "item.weight": torch.ones(2, 4)})
    state = optimizer.state_dict()["state"][0]
    assert (state["ids"].tolist(), state["sum"].tolist()) == ([5, 2], [7, 11])


@pytest.mark.parametrize("is_assigned", [False, True])
def test_a_module_that_was_built_on_meta(device, is_assigned):
    source, _ = trained(device)
    with torch.device("meta"):
        model = Model("meta")
    if not is_assigned:
        model.to_empty(device=device)
    model.load_state_dict(source.state_dict(), assign=is_assigned)
    batch = batch_on(device, rows=999)
    assert_same_bits(model(batch), source(batch))


@pytest.mark.cuda
def test_a_model_moves_with_its_ids_and_its_optimizer():
    (model, optimizer), (twin, twins) = seeded("cpu", "Adagrad"), seeded("cpu", "Adagrad")
    for each in (optimizer, twins):
        each.param_groups[0]["eps"] = 1e-2
    for device in ("cuda", "cpu", "cuda"):
        torch.manual_seed(len(model.tables.ids("item")))
        batch = batch_on("cpu", 40, rows=999)
        moved = torch.utils._pytree.tree_map(lambda it, device=device: it.to(device), batch)
        plain_step(model.to(device), optimizer, moved), plain_step(twin, twins, batch)
    assert_close(rows_by_id(model.tables), rows_by_id(twin.tables))


def test_another_process_gets_a_table_of_its_own():
    tables = one_table("cpu")
    tables({"item": torch.tensor([1])})
    received = pickle.loads(ForkingPickler.dumps(tables))
    tables({"item": torch.tensor([2])})
    before = rows_by_id(tables)
    received({"item": torch.tensor([3])})
    assert (rows_by_id(tables), received.ids("item").tolist()) == (before, [1, 3])


@pytest.mark.parametrize(
    ("ids", "weight", "message"),
    [
        ([1, 1], (2, 4), "item.ids must be distinct"),
        ([1, 2], (3, 4), "item.weight must have the shape [2, 4], got [3, 4]"),
        ([1.0], (1, 4), "item.ids must be a 1-D tensor of int64 or int32, got torch.float32"),
        ([1, 2, 3, 4], (4, 4), "item.ids must be at most max_rows, 3, got 4"),
        (None, (1, 4), "item.ids is missing"),
    ],
)
def test_a_bad_state_dict_changes_nothing(ids, weight, message):
    tables = one_table("cpu", KeyedTable(4, max_rows=3))
    tables({"item": torch.tensor([9])})
    before, state = rows_by_id(tables), {"item.weight": torch.ones(weight)}
    with raises(message):
        tables.load_state_dict(
            state | ({"item.ids": torch.tensor(ids)} if ids else {}), strict=False
        )
    assert rows_by_id(tables) == before


@pytest.mark.unsanitized
def test_an_exported_program_has_its_ids(device):
    model, batch = trained(device)[0].eval(), batch_on(device, rows=999)
    torch.export.save(torch.export.export(model, (batch,)), file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(batch), model(batch))


@pytest.mark.unsanitized
@pytest.mark.parametrize("is_traced", [False, *[True] * HAS_TORCHSCRIPT])
def test_a_program_keeps_ids_and_rows_together_while_training_goes_on(device, is_traced):
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = one_table(device, KeyedTable(4))

        def forward(self, ids):
            return self.tables({"item": ids}).pooled

    model, ids = Pooled(), torch.tensor([1, 2, 3, 499], device=device)
    model(ids[:3])
    make = torch.jit.trace if is_traced else lambda *args: torch.export.export(*args).module()
    program = make(model.eval(), (ids,))
    model.train()(torch.arange(10, 500, device=device))
    model.tables.evict("item", keep=400)
    assert_close(program(ids), model.eval()(ids))


@pytest.mark.parametrize("is_in_one_module", [False, True])
def test_a_tied_weight_is_refused(is_in_one_module):
    specs = {"a": KeyedTable(4), "b": KeyedTable(4)}
    first = EmbeddingTables(specs)
    second = first if is_in_one_module else EmbeddingTables(specs)
    second["b"].weight = first["a"].weight
    with raises("cannot share its weight with another table"):
        second(dict.fromkeys(specs, torch.tensor([1])))


class TestChanges:
    @pytest.fixture(autouse=True)
    def with_a_server(self, device):
        self.device, (self.model, self.optimizer) = device, trained(device)
        self.tables, self.server = self.model.tables, Model(device).tables.eval()
        self.sync()

    def step(self):
        plain_step(self.model, self.optimizer, batch_on(self.device, rows=999))

    def sync(self):
        self.server.apply_changes(changes := self.tables.changes(self.server.num_steps()))
        for name in ("user", "item"):
            assert rows_by_id(self.server, name) == rows_by_id(self.tables, name)
        assert_same_bits(self.server["city"].weight, self.tables["city"].weight)
        return changes

    def test_they_have_only_what_has_changed(self):
        self.step()
        self.sync()
        batch, before = batch_on(self.device, rows=999), set(self.tables.ids("user").tolist())
        plain_step(self.model.eval(), self.optimizer, batch)
        self.tables.evict("user", unused_for=2)
        changes = self.sync()
        assert {*changes["user.ids"].tolist()} == {*batch["user"].tolist()} & before
        assert {*changes["user.evicted"].tolist()} == before - {*self.tables.ids("user").tolist()}

    def test_a_write_that_no_lookup_made(self):
        self.step()
        with torch.no_grad():
            self.tables["item"].weight.mul_(0.5)
        self.step()
        assert "user.evicted" in self.sync()

    def test_a_dense_gradient(self):
        self.step()
        plain_step(lambda weight: weight.square().sum(), self.optimizer, self.tables["item"].weight)
        self.sync()

    def test_a_gradient_that_is_used_after_the_changes_were_taken(self):
        self.step()
        self.sync()
        self.optimizer.step()
        self.sync()

    def test_a_trainer_that_went_back_to_a_checkpoint(self):
        saved = self.model.state_dict()
        self.step()
        self.sync()
        self.model.load_state_dict(saved)
        self.step()
        self.step()
        self.sync()

    def test_a_copy_of_an_abandoned_run_is_refused(self):
        saved, batch = self.model.state_dict(), batch_on(self.device, rows=999)
        for _ in range(2):
            plain_step(self.model, self.optimizer, batch)
        self.sync()
        self.model.load_state_dict(saved)
        self.tables.changes()
        for _ in range(3):
            plain_step(self.model, self.optimizer, batch)
        with raises("run differs from this copy's", ValueError):
            self.sync()
        self.server.apply_changes(self.tables.changes())
        self.step()
        assert "user.evicted" in self.sync()

    def test_a_copy_that_has_admitted_ids_is_refused(self):
        self.server.train()(batch_on(self.device, rows=10**9))
        self.step()
        with raises("ids would differ from the trainer's", ValueError):
            self.sync()

    def test_a_stale_whole_table_is_refused(self):
        stale = self.tables.changes()
        self.step()
        self.sync()
        with raises("lead from step 0 to 4, but this copy is at step 5", ValueError):
            self.server.apply_changes(stale)

    def test_evictions_that_have_been_forgotten(self):
        for _ in range(8):
            plain_step(self.model, self.optimizer, batch_on(self.device, 200, rows=10**9))
            self.tables.evict("user", keep=0)
        assert "user.evicted" not in self.sync()

    def test_a_gap_and_a_late_arrival_are_refused(self):
        self.step()
        late = self.sync()
        self.step()
        self.step()
        with raises("lead from step 6 to 7, but this copy is at step 5", ValueError):
            self.server.apply_changes(self.tables.changes(since=6))
        self.sync()
        with raises("lead from step 4 to 5, but this copy is at step 7", ValueError):
            self.server.apply_changes(late)

    @pytest.mark.unsanitized
    def test_other_threads_never_read_a_moving_row(self):
        """The second batch's rows stay the same, but move whenever the first's ids go."""
        batches, states = [batch_on(self.device, 50, rows=10**9) for _ in range(2)], []
        for kept in (batches[1:], batches):
            self.tables.evict("user", keep=0)
            for batch in kept:
                self.tables(batch)
            states.append(self.tables.changes())
        with torch.no_grad():
            expected = self.tables(batches[1])["user"]

        def read():
            with torch.no_grad():
                return all(
                    torch.equal(self.server(batches[1])["user"], expected) for _ in range(99)
                )

        self.server.apply_changes(states[1])
        with ThreadPoolExecutor(2) as pool:
            readers = [pool.submit(read) for _ in range(2)]
            while not all(reader.done() for reader in readers):
                for state in states:
                    self.server.apply_changes(state)
        assert all(reader.result() for reader in readers)
