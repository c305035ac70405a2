"""The step that all optimizers share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from serrate._native import embedding as native
from serrate.embedding._modules.tracing import uncompiled
from serrate.nn import _ops
from serrate.nn._bank import Bank, Update
from serrate.nn._engine import is_native
from serrate.nn._gradient import KeptGradient, by_kept, contents_of
from serrate.nn._kept import Kept, is_captured_on
from serrate.nn._keyed.states import UNPLACED, RowState
from serrate.nn._registry import keyed_tables, register_optimizer, table_identities
from serrate.nn._specs import DTYPES
from serrate.nn._term import Term
from serrate.optim import _keyed
from serrate.optim._state import Slot, dense_state, step_count, table_state

Group = dict[str, Any]
State = dict[str, Any]

#: These options of PyTorch's optimizers must keep their defaults.
_NOT_OFFERED = "dampening", "amsgrad", "differentiable"
#: These choose among PyTorch's kernels, which is of no account for the result.
_OF_NO_ACCOUNT = "foreach", "fused", "capturable"
_NOT_NEGATIVE = (
    *("lr", "eps", "weight_decay", "momentum"),
    *("lr_decay", "initial_accumulator_value", "eta"),
)


class Scaling(NamedTuple):
    """What a `GradScaler` tells a step. Neither is read on the host."""

    #: The gradients are this many times too large.
    grad_scale: Tensor | None = None
    #: It is 1 if the step is to be skipped.
    found_inf: Tensor | None = None

    def to(self, device: torch.device) -> "Scaling":
        return Scaling(*(None if each is None else each.to(device).view(()) for each in self))


class Trained(NamedTuple):
    """A parameter in a step. Reading these from PyTorch again would be slow."""

    weight: Tensor
    gradient: Tensor
    state: State


class TableOptimizer(torch.optim.Optimizer):
    """Tables that have always stepped together share one count of steps, and so one update."""

    _step_supports_amp_scaling = True
    #: Whether PyTorch's nearest optimizer keeps a count of steps.
    _counts_dense_steps = True

    def __init__(self, params: ParamsT, defaults: Group, others: Group) -> None:
        for name in others.keys() - {*_NOT_OFFERED, *_OF_NO_ACCOUNT}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        self._check({**defaults, **others})
        self._tables: set[Tensor] = set()
        self._dense_banks: dict[Tensor, Bank] = {}
        super().__init__(params, defaults)
        register_optimizer(self)

    def _slots(self, group: Group) -> list[Slot]:
        raise NotImplementedError

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        """Returns the name of the native optimizer, and its `Settings` but for the rate."""
        raise NotImplementedError

    def _update_dense(
        self, group: Group, params: list[Tensor], states: list[list[Tensor]], **options: Any
    ) -> None:
        """Calls PyTorch's function. `states` has the gradients, each slot, and then the counts."""
        raise NotImplementedError

    def _slot_names(self, group: Group) -> list[str]:
        return [slot.name for slot in self._slots(group)]

    def _dense_names(self, group: Group) -> list[str]:
        """Names the whole state of a parameter that is no table."""
        return self._slot_names(group) + ["step"] * self._counts_dense_steps

    def _check(self, group: Group) -> None:
        for name in _NOT_OFFERED:
            if group.get(name):
                raise NotImplementedError(f"serrate.optim does not offer {name}={group[name]!r}")
        for name in _NOT_NEGATIVE:
            value = group.get(name, 0)
            if not isinstance(value, Tensor) and not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {betas}")
        if group.get("nesterov") and not group["momentum"]:
            raise ValueError("Nesterov momentum requires a momentum")

    def add_param_group(self, param_group: Group) -> None:
        """Makes the state at once, since a loader fills only what a `state_dict` has."""
        super().add_param_group(param_group)
        group, identities = self.param_groups[-1], table_identities()
        self._check(group)
        self._tables.update(
            each for each in group["params"] if id(each) in identities and _can_be_fused(each)
        )
        self._settle(group, [each for each in group["params"] if each.requires_grad])

    def row_states(self, weight: Tensor) -> list[RowState] | None:
        """A keyed table asks for these when its rows move. It gets None unless it is ours."""
        if weight not in self._tables:
            return None
        state = self.state.get(weight, {})
        groups = (it for it in self.param_groups if any(each is weight for each in it["params"]))
        initial = {slot.name: slot.initial for group in groups for slot in self._slots(group)}
        names = [name for name in state if name not in ("step", UNPLACED)]
        return [RowState(state, name, initial.get(name, 0)) for name in names]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. If this raises, it has changed nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        uncompiled(self._step)()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Each table gets a count of its own, since some formats refuse shared tensors.

        It is a float there, as PyTorch's optimizers need it.
        """
        saved, keyed = super().state_dict(), keyed_tables()
        weights = {
            key: weight
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True)
            for weight, key in zip(group["params"], saved_group["params"], strict=True)
        }
        for key, state in saved["state"].items():
            if state and (table := keyed.get(id(weights.get(key)))):
                state = saved["state"][key] = _keyed.saved_state(table, state)
            if "step" in state and not state["step"].is_floating_point():
                saved["state"][key] = state | {"step": state["step"].double()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the `state_dict` of the optimizer of this name in `torch.optim`."""
        of_tables: dict[Tensor, dict[str, Any]] = {}

        def set_tables_aside(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            """PyTorch would give their states the table's dtype, in a GPU's memory."""
            states, keyed = dict(saved["state"]), keyed_tables()
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                slots = self._slots({**self.defaults, **saved_group})
                for weight, key in zip(group["params"], saved_group["params"], strict=False):
                    old = states.get(key, {})
                    missing = [slot.name for slot in slots if slot.name not in old]
                    if missing and step_count(old):
                        raise ValueError(
                            f"the state_dict is another optimizer's, since it lacks {missing}"
                        )
                    if weight in self._tables and states.pop(key, None):
                        if table := keyed.get(id(weight)):
                            new = _keyed.loaded_state(table, slots, old)
                        else:
                            new = {
                                it.name: table_state(weight, it, old.get(it.name)) for it in slots
                            }
                        of_tables[weight] = {"step": step_count(old), **new}
            return {**saved, "state": states}

        with self.register_load_state_dict_pre_hook(set_tables_aside):
            super().load_state_dict(state_dict)
        self.state.update(of_tables)
        for group in self.param_groups:
            group.update({**self.defaults, **group})
            self._settle(
                group,
                [each for each in group["params"] if each.requires_grad or each in self.state],
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": self._tables, "_dense_banks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register_optimizer(self)

    @torch.no_grad()
    def _step(self) -> None:
        work = [(group, *self._survey(group)) for group in self.param_groups]
        for kept in by_kept(each.gradient for _, tables, _ in work for each in tables):
            kept.bank.raise_faults()
            kept.terms()

        found_inf = getattr(self, "found_inf", None)
        found_inf = found_inf.clamp(max=1) if isinstance(found_inf, Tensor) else None
        scaling = Scaling(getattr(self, "grad_scale", None), found_inf)
        with _keyed.updating(each for _, tables, _ in work for each in tables):
            for group, tables, others in work:
                for cohort in self._cohorts(group, tables):
                    self._step_tables(group, cohort, scaling.to(cohort[0].weight.device))
                if others:
                    self._step_dense(group, others, scaling)

    def _survey(self, group: Group) -> tuple[list[Trained], list[Trained]]:
        """Returns the tables that have a gradient and the other parameters, with states ready."""
        self._check(group)
        of_tables, of_others = [*self._slot_names(group), "step"], self._dense_names(group)
        tables: list[Trained] = []
        others: list[Trained] = []
        unready = []
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                state, is_table = self.state[weight], weight in self._tables
                if is_table and type(gradient) is not KeptGradient and not is_native(weight):
                    self._tables.remove(weight)
                    unready.append(weight)
                    is_table = False
                (tables if is_table else others).append(Trained(weight, gradient, state))
                if not _is_ready(weight, state, of_tables if is_table else of_others, is_table):
                    unready.append(weight)
        if unready:
            _refuse_in_capture(unready[0])
            self._settle(group, unready)
        return tables, others

    @torch.inference_mode(False)
    def _settle(self, group: Group, params: Iterable[Tensor]) -> None:
        """Gives each parameter its whole state, on its device."""
        counts: dict[tuple[int, torch.device], Tensor] = {}
        for parameter in params:
            state, device = self.state[parameter], parameter.device
            is_table, count = parameter in self._tables, step_count(state)
            for slot in self._slots(group):
                old, shape = state.get(slot.name), slot.shape_for(parameter, is_table)
                # PyTorch's optimizers would not have made it yet.
                if old is not None and old.shape != shape and count == 0:
                    old = None
                if not is_table:
                    state[slot.name] = dense_state(parameter.detach(), slot, old)
                elif old is None or (old.device, old.shape) != (device, shape):
                    state[slot.name] = table_state(parameter, slot, old)
            if is_table:
                if (count, device) not in counts:
                    counts[count, device] = torch.full((), count, dtype=torch.int64, device=device)
                state["step"] = counts[count, device]
            elif self._counts_dense_steps:
                state["step"] = torch.full((), count, dtype=torch.float32, device=device)

    def _cohorts(self, group: Group, tables: list[Trained]) -> Iterable[list[Trained]]:
        """Groups the tables by their count. Those that leave others behind get a new one."""
        cohorts: dict[int, list[Trained]] = {}
        for table in tables:
            cohorts.setdefault(id(table.state["step"]), []).append(table)
        if tables and len(tables) < len(group["params"]):
            sizes = Counter(id(state.get("step")) for state in self.state.values())
            for members in (each for count, each in cohorts.items() if len(each) < sizes[count]):
                _refuse_in_capture(members[0].weight)
                own = members[0].state["step"].clone()
                for table in members:
                    table.state["step"] = own
        return cohorts.values()

    def _step_tables(self, group: Group, tables: list[Trained], scaling: Scaling) -> None:
        (optimizer, settings), rate = self._native(group), group["lr"]
        count = tables[0].state["step"].view(1)
        is_on_device = isinstance(rate, Tensor) and not rate.is_cpu
        step = _ops.next_step(
            _ops.Settings(count, 0.0 if is_on_device else float(rate), **settings)
        )
        if is_on_device:
            step[native.LEARNING_RATE] = rate.view(())
        if group.get("lr_decay"):
            step[native.LEARNING_RATE] /= 1 + (count[0] - 1) * group["lr_decay"]

        names = self._slot_names(group)
        for bank, term, numbered in self._gradients_of(tables, scaling):
            if group.get("maximize"):
                term = term.scaled(-1.0)
            if scaling.found_inf is not None:
                term = term.without(scaling.found_inf.bool(), bank.layout.num_rows)
            weights = {number: table.weight for number, table in numbered.items()}
            states = [{n: table.state[name] for n, table in numbered.items()} for name in names]
            # The count makes the rounding repeat on every rank, and after a checkpoint.
            seed = None if bank.dtype == torch.float32 else count
            bank.update(term, weights, states, Update(optimizer, step, seed))
        if scaling.found_inf is not None:
            count.sub_(scaling.found_inf.long())

    def _gradients_of(
        self, tables: list[Trained], scaling: Scaling
    ) -> Iterable[tuple[Bank, Term, dict[int, Trained]]]:
        """Yields each term with its tables, by their numbers in its bank."""
        sharing: dict[Kept, dict[int, Trained]] = defaultdict(dict)
        for table in tables:
            contents = contents_of(table.gradient)
            # One gradient may have been assigned to two tables.
            if contents is None or (contents.kept and contents.table in sharing[contents.kept]):
                yield *self._dense_gradient_of(table, scaling), {0: table}
            elif contents.kept is not None:
                sharing[contents.kept][contents.table] = table
        for kept, numbered in sharing.items():
            kept.bank.waiting.discard(kept)
            if scaling.grad_scale is not None:
                kept.scale(numbered, scaling.grad_scale.reciprocal())
            if (term := kept.total()) is not None:
                yield kept.bank, term, numbered

    def _dense_gradient_of(self, table: Trained, scaling: Scaling) -> tuple[Bank, Term]:
        weight, gradient, _ = table
        if scaling.grad_scale is not None:
            gradient.div_(scaling.grad_scale)
        gradient = gradient.read() if isinstance(gradient, KeptGradient) else gradient.to_dense()
        bank = self._dense_banks.get(weight)
        outline = [weight.shape], weight.dtype, weight.device
        if bank is None or (bank.shapes, bank.dtype, bank.device) != outline:
            bank = self._dense_banks[weight] = Bank([weight], [0], {})
        return bank, Term.of_dense(gradient, bank.vector_width, bank.key_bounds.dtype)

    def _step_dense(self, group: Group, others: list[Trained], scaling: Scaling) -> None:
        names = self._dense_names(group)
        kinds: dict[bool, list[Trained]] = defaultdict(list)
        for each in others:
            kinds[_has_fused_kernel(each)].append(each)
        for is_fused, some in kinds.items():
            weights, gradients = [each.weight for each in some], [each.gradient for each in some]
            states = [gradients, *([each.state[name] for each in some] for name in names)]
            if is_fused:
                self._update_dense(group, weights, states, fused=True, **scaling._asdict())
            elif not scaling.found_inf:
                if scaling.grad_scale is not None:
                    for gradient in gradients:
                        gradient.div_(scaling.grad_scale.to(gradient.device))
                self._update_dense(group, weights, states, foreach=False)


def _is_ready(weight: Tensor, state: State, names: Sequence[str], is_table: bool) -> bool:
    """It is not if it has moved or grown, was frozen, or has a momentum now that it lacked."""
    if not names:
        return True
    if not all(map(state.__contains__, names)):
        return False
    first = state[names[0]]
    return (
        first.device == weight.device
        and first.shape == weight.shape[: first.dim()]
        and (is_table or first.dtype == weight.dtype)
    )


def _can_be_fused(weight: Tensor) -> bool:
    """A table on `meta` will be elsewhere by the first step."""
    return is_native(weight) or (weight.is_meta and weight.dtype in DTYPES)


def _has_fused_kernel(trained: Trained) -> bool:
    """PyTorch's fused kernels follow a `GradScaler` and a CUDA graph without the host."""
    weight, gradient, _ = trained
    is_plain = not gradient.is_sparse and gradient.stride() == weight.stride()
    return is_plain and weight.is_cuda and weight.is_floating_point()


def _refuse_in_capture(tensor: Tensor) -> None:
    if is_captured_on(tensor.device):
        raise RuntimeError(
            "the optimizer's state must be ready before a CUDA graph's capture. Run one step first"
        )
