"""Sorts a profiled step's time into what FBGEMM or serrate spent, and the rest."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

_SPARSE = re.compile(r"\b(fbgemm|fbgemm_gpu|serrate)::")


class Profile(NamedTuple):
    """Microseconds per step, by name. On the CPU, each op counts as a kernel."""

    kernels: Counter[str]
    #: The kernels that the library's ops launched, sorts and fills included.
    sparse_kernels: Counter[str]
    #: Each op's time, without the ops that it called.
    host_ops: Counter[str]

    @classmethod
    def of(cls, events: Iterable[Any], num_steps: int) -> "Profile":
        events = list(events)
        on_host = [event for event in events if event.device_type.name == "CPU"]
        on_device = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]

        def per_step(times: Iterable[tuple[str, float]]) -> Counter[str]:
            sums: Any = Counter()
            for name, time in times:
                # A pipeline numbers its stages by their batch.
                sums[re.sub(r" \d+ ##$", " ##", name)] += time / num_steps
            return sums

        host_ops = per_step((event.name, event.self_cpu_time_total) for event in on_host)
        sparse_ops = list(filter(_is_in_sparse_op, on_host))
        if not on_device:
            sparse = per_step((event.name, event.self_cpu_time_total) for event in sparse_ops)
            return cls(host_ops, sparse, host_ops)
        kernels = per_step((event.name, event.time_range.elapsed_us()) for event in on_device)
        launched = per_step((k.name, k.duration) for event in sparse_ops for k in event.kernels)
        named = per_step((e.name, e.time_range.elapsed_us()) for e in on_device if _is_named(e))
        return cls(kernels, (launched & kernels) | named, host_ops)


def _is_named(event: Any) -> bool:
    return bool(_SPARSE.search(event.name))


def _is_in_sparse_op(event: Any) -> bool:
    return event is not None and (_is_named(event) or _is_in_sparse_op(event.cpu_parent))
