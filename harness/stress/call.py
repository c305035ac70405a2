"""One call of an op, as data: its arguments on the CPU, by the names in its schema."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from harness.support import ops
from serrate.embedding._modules.ops import Parts
from serrate.nn._ops import OwnParts

# What the modules' private ops write. Their schemas hide it from tracing.
_UNDECLARED_WRITES = {
    *Parts._fields,
    *OwnParts._fields,
    *("cached_weights", "cached_momentum1", "cached_momentum2", "tables", "cached", "tags"),
    *("changed", "stamps", "counts", "stats", "iter", "num_steps", "overflow_flag"),
}
_OTHER_UNDECLARED_WRITES = {
    "_keyed_table__rows": {"indexes", "counters", "reports", "weights"},
    "zero_collision_hash": {"identities", "metadata", "runtime_meta"},
}


@dataclass(frozen=True)
class Slot:
    """An argument, or an item of one."""

    path: tuple
    type: torch.Type
    value: object
    is_optional: bool

    def __str__(self):
        return self.path[0] + "".join(f"[{index}]" for index in self.path[1:])


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict
    #: Slots whose values a module makes and no user sees, so that the op takes them on trust.
    trusted: tuple = ()

    @classmethod
    def of(cls, name, args, trusted=(), **by_name):
        declared = getattr(ops, name).default._schema.arguments
        values = [*args, *(argument.default_value for argument in declared[len(args) :])]
        arguments = {argument.name: value for argument, value in zip(declared, values, strict=True)}
        assert by_name.keys() <= arguments.keys()
        return cls(name, arguments | by_name, trusted)

    @property
    def op(self):
        return getattr(ops, self.name).default

    @property
    def written(self):
        """The names of the arguments that may change."""
        declared = {argument.name for argument in self.op._schema.arguments if argument.is_write}
        hidden = _UNDECLARED_WRITES if self.name.startswith("_embedding_") else set()
        hidden = _OTHER_UNDECLARED_WRITES.get(self.name, hidden)
        return [name for name in self.arguments if name in declared | hidden]

    @cached_property
    def slots(self):
        def walk(path, type, value):
            if is_optional := isinstance(type, torch.OptionalType):
                type = type.getElementType()
            if value is not None:
                yield Slot(path, type, value, is_optional)
            if isinstance(value, list):
                for index, item in enumerate(value):
                    yield from walk((*path, index), type.getElementType(), item)

        return [
            slot
            for argument in self.op._schema.arguments
            for slot in walk((argument.name,), argument.type, self.arguments[argument.name])
        ]

    def slots_of(self, *types):
        return [slot for slot in self.slots if isinstance(slot.type, types)]

    def untrusted_slots_of(self, *types):
        return [slot for slot in self.slots_of(*types) if not self.trusts(slot)]

    def trusts(self, slot):
        return slot.path[0] in self.trusted or str(slot) in self.trusted

    def with_values(self, changes):
        """Takes pairs of a slot and its new value."""

        def changed(nest, path, value):
            if not path:
                return value
            copy = nest.copy()
            copy[path[0]] = changed(nest[path[0]], path[1:], value)
            return copy

        arguments = self.arguments
        for slot, value in changes:
            arguments = changed(arguments, slot.path, value)
        return replace(self, arguments=arguments)

    def with_value(self, slot, value):
        return self.with_values([(slot, value)])
