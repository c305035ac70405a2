"""Opens the pickles of stored format 1, which name private modules that no longer exist.

Unpickling imports `serrate` before any module under it, so these are in place when it asks.
"""

import sys
from types import ModuleType

from serrate import embedding, features
from serrate._switch.fbgemm import codec, options
from serrate.embedding._modules import cache_plan, layout, optimizers

#: For each old module, the one that has its classes now.
_MOVED = {
    "serrate._packed": features,
    "serrate._switch.fbgemm_codec": codec,
    "serrate._switch.fbgemm_options": options,
    "serrate._tbe": embedding,
    "serrate._tbe.cache_plan": cache_plan,
    "serrate._tbe.dense": embedding,
    "serrate._tbe.enums": embedding,
    "serrate._tbe.layout": layout,
    "serrate._tbe.optimizers": optimizers,
    "serrate._tbe.split": embedding,
}

for _name, _home in _MOVED.items():
    _old = sys.modules[_name] = ModuleType(_name)
    vars(_old).update({name: each for name, each in vars(_home).items() if isinstance(each, type)})
    _old.__path__ = []  # The import system asks a parent module for this.
