"""The feature ops."""

from serrate.features._ops.columns import *
from serrate.features._ops.ragged import *
