"""The sparse ops, with which TorchRec moves features."""

from serrate.sparse._ops.columns import *
from serrate.sparse._ops.devices import *
from serrate.sparse._ops.ids import *
from serrate.sparse._ops.reorder import *
from serrate.sparse._ops.rows import *
from serrate.sparse._ops.segments import *
